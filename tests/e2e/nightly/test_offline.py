"""vLLM's offline API."""

import sys

import pytest

from tests.e2e.test_startup import run

pytestmark = pytest.mark.host_only


OFFLINE = """
import sys, torch, transformers, vllm
torch.set_num_threads(2)
torch.ones(1 << 22).exp().sum()  # starts OpenMP's threads, which a fork does not copy
model = sys.argv[1]
engine = vllm.LLM(model, skip_tokenizer_init=True, enable_prompt_embeds=True)
table = transformers.AutoModel.from_pretrained(model).get_input_embeddings().weight.detach()
tokens = list(range(5, 300))
greedy = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
answers = engine.generate([{"prompt_token_ids": tokens}, {"prompt_embeds": table[tokens]}], greedy)
first, second = (list(answer.outputs[0].token_ids) for answer in answers)
print("answers agree:", len(first), first == second)
"""


def test_offline_with_prompt_embeddings_after_the_parent_used_threads(tiny_model):
    settings = {"HWPLUGIN_BACKEND": "host", "HWPLUGIN_HOST_THREADS": "2"}
    result = run(sys.executable, "-c", OFFLINE, tiny_model("mistral"), **settings)
    assert "answers agree: 8 True" in result.stdout, result.stderr[-3000:]
