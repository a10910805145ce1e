"""What converting FP8 to int8 costs a real model. It needs no engine, and prints its figures."""

import torch
import transformers
from torch.nn import functional

from hwplugin.portable.quantised.integers import IntegerMatrix
from tests.e2e import parity
from tests.e2e.engine import SMOLLM2
from tests.e2e.quantised import published

TEXT = (
    "The river rises in the northern hills and flows for three hundred kilometres to the sea. "
    "In spring, melting snow doubles its flow, and the towns along its banks raise their walls.\n\n"
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n\n"
    "Question: A train covers 180 kilometres in two hours. How far does it go in five hours?\n"
    "Answer: Its speed is 90 kilometres an hour, so in five hours it goes 450 kilometres.\n\n"
    "To make bread, mix flour, water, salt and yeast. Knead the dough until it is smooth, let it "
    "rise for an hour in a warm place, and bake it until the crust is brown."
)


@torch.no_grad()
def test_rounding_again_costs_less_than_fp8_itself_did():
    model = parity.load_reference(SMOLLM2)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode(TEXT)
    weights = [x for name, x in model.named_parameters() if name.endswith("_proj.weight")]
    original = parity.reference_logprobs(model, tokens)

    def divergence():
        ours = parity.reference_logprobs(model, tokens)
        return functional.kl_div(ours, original, log_target=True, reduction="batchmean").item()

    for weight in weights:
        weight.copy_(published.block_fp8(weight, most_spread=1)[1])
    as_published = divergence()
    for weight in weights:
        [(_, rounded)] = IntegerMatrix.rounding(weight.clone()).parameters(None)
        weight.copy_(rounded)
    converted = divergence()
    print(f"KL over {len(tokens)} tokens: {as_published:.4f} in FP8, {converted:.4f} converted")
    assert 0 < as_published < converted < 2 * as_published
