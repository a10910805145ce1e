"""Run in llmcompressor's environment: rounds a model's weights, with no calibration data.

Usage: python run_llmcompressor.py MODEL FOLDER MODIFIER_AS_JSON
"""

import json
import sys

import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier


def main(source, folder, settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**json.loads(settings)))
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
