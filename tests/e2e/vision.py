"""Tiny random models that see, with their processors, and the comparison of their answers."""

import base64
import io
import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from hwplugin.diagnostics.selftest.engine import spread_out
from tests.e2e import parity, tiny_models
from tests.e2e.engine import TOP_LOGPROBS

_QWEN_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_KIMI_TOKENS = ("<|media_begin|>", "<|media_end|>", "<|media_pad|>")
_KIMI_NAMES = {
    "language_model.model.blocks.": "language_model.model.layers.",
    "model.mm_projector.": "mm_projector.",
    "encoder.patch_embed.": "patch_embed.",
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 144,  # heads of 72, as in the real ones
    "num_heads": 2,
    "intermediate_size": 64,
    "out_hidden_size": 128,
    "num_position_embeddings": 64,
    "initializer_range": 0.08,
}
_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{% if part.type == 'text' %}{{ part.text }} {% else %}IMAGE {% endif %}"
    "{% endfor %}{% endfor %}Answer:"
)


def save_tokenizer(folder, special_tokens, image):
    """A token for each byte, then fillers, and last the special tokens."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spare = tiny_models.VOCAB_SIZE - len(letters) - len(special_tokens)
    words = (*letters, *(f"w{index}" for index in range(spare)), *special_tokens)
    vocabulary = {word: index for index, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    splitter.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="w0",
        eos_token="w2",
        extra_special_tokens=list(special_tokens),
        chat_template=_TEMPLATE.replace("IMAGE", image),
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_qwen(folder, model_type, text_model, **changes):
    start, end, image, _ = _QWEN_TOKENS
    tokenizer = save_tokenizer(folder, _QWEN_TOKENS, start + image + end)
    text = tiny_models.settings_of(text_model) | {"norm_topk_prob": True} | changes
    is_linear = "linear_num_key_heads" in text
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10] if is_linear else [24, 20, 20],
        "partial_rotary_factor": 0.25 if is_linear else 1.0,
    }
    keys = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=_QWEN_TOWER | {"deepstack_visual_indexes": [] if is_linear else [0]},
        **dict(zip(keys, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS), strict=True)),
    )
    _save_model(folder, config)
    if model_type == "qwen3_vl_moe":
        _transpose_experts(folder)
    size = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 256**2}}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**size),
        video_processor=transformers.Qwen3VLVideoProcessor(**size),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)
    return folder


def _transpose_experts(folder):
    """As they are published. transformers reads either form, and saves the other."""
    weights = load_file(folder / "model.safetensors")
    weights |= {name: x.mT.contiguous() for name, x in weights.items() if ".experts." in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def save_kimi(folder, text_model, **changes):
    """Its published image processor is remote code, so vLLM's and transformers' own stand in."""
    tokenizer = save_tokenizer(folder, _KIMI_TOKENS, "<|media_begin|><|media_pad|><|media_end|>")
    tower = {"num_hidden_layers": 2, "hidden_size": 144, "num_attention_heads": 2}
    tower |= {"intermediate_size": 64, "pos_emb_height": 8, "pos_emb_width": 8}
    config = transformers.AutoConfig.for_model(
        "kimi_k25",
        text_config=tiny_models.settings_of(text_model) | {"model_type": text_model} | changes,
        vision_config=tower | {"initializer_range": 0.08},
        projection_hidden_size=tower["hidden_size"],
        image_token_id=tokenizer.convert_tokens_to_ids("<|media_pad|>"),
        tie_word_embeddings=False,
    )
    _save_model(folder, config)
    _name_as_published(folder, config)
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    limits = {"in_patch_limit": 400, "in_patch_limit_each_frame": 16, "in_patch_limit_video": None}
    limits |= {"patch_limit_on_one_side": 64, "fixed_output_tokens": None}
    sizes = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    settings = transformers.Kimi_K25ImageProcessor(**halves).to_dict()
    settings["media_proc_cfg"] = halves | limits | sizes
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def _name_as_published(folder, config):
    config.architectures = ["KimiK25ForConditionalGeneration"]
    config.use_unified_vision_chunk = True
    config.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    for saved, published in _KIMI_NAMES.items():
        weights = {name.replace(saved, published): x for name, x in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _save_model(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    spread_out(model)
    model.save_pretrained(folder)


def noise(width, height, seed):
    pixels = numpy.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="uint8")
    return Image.fromarray(pixels)


def as_part(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def ask(engine, images, text="What is it?", new_tokens=8):
    """The answer, in the form of a completion's choice."""
    content = [{"type": "text", "text": "Look."}, *map(as_part, images)]
    reply = engine.server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": [*content, {"type": "text", "text": text}]}],
        max_tokens=new_tokens,
        temperature=0,
        ignore_eos=True,
        logprobs=True,
        top_logprobs=TOP_LOGPROBS,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    [choice] = reply["choices"]
    places = choice["logprobs"]["content"]
    tops = [{top["token"]: top["logprob"] for top in place["top_logprobs"]} for place in places]
    return choice | {
        "prompt_token_ids": reply["prompt_token_ids"],
        "logprobs": {"top_logprobs": tops},
    }


@dataclass(frozen=True)
class Reference:
    model: object
    processor: object

    @classmethod
    def load(cls, folder):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        return cls(model, transformers.AutoImageProcessor.from_pretrained(folder))

    def errors(self, images, choice):
        pixels = self.processor(images, return_tensors="pt")
        prompt = len(choice["prompt_token_ids"])

        def seeing(tokens):
            is_image = tokens == self.model.config.image_token_id
            # A random model may say that token too, and it then stands for no image.
            is_image[:, prompt:] = False
            output = self.model(tokens, mm_token_type_ids=is_image.int(), **pixels)
            return SimpleNamespace(logits=output.logits)

        return parity.errors(seeing, [choice])
