"""Compares the engine's log-probabilities with transformers' in float32, teacher-forced."""

import random

import torch
import transformers

FLOAT32_TOLERANCE = 1e-3


def load_reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


@torch.inference_mode()
def reference_logprobs(reference, tokens):
    """Row i is the distribution of the token after tokens[i]."""
    return reference(torch.tensor([tokens])).logits[0].log_softmax(-1)


def errors(reference, choices):
    """The gap of each reported log-probability, at every generated position."""
    gaps = []
    for choice in choices:
        prompt, answer = choice["prompt_token_ids"], choice["token_ids"]
        expected = reference_logprobs(reference, prompt + answer)[len(prompt) - 1 : -1]
        for row, token, top in zip(
            expected, answer, choice["logprobs"]["top_logprobs"], strict=True
        ):
            reported = {int(key.removeprefix("token_id:")): value for key, value in top.items()}
            gaps += [value - row[other].item() for other, value in reported.items()]
            # Greedy decoding must also have found the reference's best token, or its equal.
            gaps.append(reported[token] - row.max().item())
    return torch.tensor(gaps).abs()


def assert_parity(reference, choices, tolerance=FLOAT32_TOLERANCE):
    largest = errors(reference, choices).max().item()
    print(f"largest gap: {largest:.2e}")
    assert largest <= tolerance


def assert_close_on_average(engine, reference, prompts, new_tokens, tolerance):
    """For lower precisions: the mean gap is within `tolerance`, and a planted fault's is not."""
    sound = errors(reference, engine.greedy(prompts, new_tokens)).mean().item()
    with engine.planted_fault():
        faulty = errors(reference, engine.greedy(prompts, new_tokens)).mean().item()
    print(f"mean gap: {sound:.4f}, with a planted fault: {faulty:.4f}")
    assert sound <= tolerance < faulty


def random_prompts(lengths, vocab_size, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]
