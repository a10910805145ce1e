"""Run in a quantisation tool's environment: a tiny random model that its transformers can read.

Usage: python write_source.py FOLDER MODEL_TYPE SETTINGS_AS_JSON
"""

import json
import sys

import tokenizers
import torch
import transformers


def main(folder, model_type, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if "norm" in name or name.endswith(".bias"):  # ones and zeros would hide being ignored
            tensor += 0.1 * torch.randn_like(tensor)
    model.to(config.dtype).save_pretrained(folder)

    words = {f"w{index}": index for index in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="w0",
        eos_token="w2",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
