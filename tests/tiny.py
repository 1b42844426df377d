"""Tiny random models, a byte tokenizer and toy data. Nothing here downloads."""

import json
import random
import tempfile
import time
from unittest.mock import patch

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import align_mol
from align_mol.data.tokens import Chat
from align_mol.policy.model import Policy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{{ '\\n' }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt else '' }}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 12},
    "gemma3_text": {"head_dim": 8, "sliding_window": 12, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt2": {},
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
}


def tokenizer(template=TEMPLATE):
    symbols = ["<pad>", "<s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="<end>", chat_template=template
    )


def model(architecture="llama", kind=transformers.AutoModelForCausalLM, seed=0, **options):
    torch.manual_seed(seed)
    settings = SIZES | {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings |= {"initializer_range": 0.2} | ({} if architecture in ("gpt2", "bert") else {"num_key_value_heads": 2})
    config = transformers.AutoConfig.for_model(architecture, **settings | ARCHITECTURES.get(architecture, {}) | options)
    return kind.from_config(config).eval()


def save(folder, network, template=TEMPLATE):
    network.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def policy(architecture="llama", batch_tokens=None):
    return Policy(model(architecture).to(DEVICE), batch_tokens)


def chat(max_prompt_tokens=200, max_reply_tokens=20, stop_ids=()):
    return Chat(tokenizer(), max_prompt_tokens, max_reply_tokens, stop_ids)


def user(text):
    return [{"role": "user", "content": text}]


def letters(chance, length=8):
    return "".join(chance.choices("abc", k=length))


def counting(letter, factor=1):
    return lambda prompts, responses: [factor * response.count(letter) for response in responses]


def pool(size=40, candidates=4, seed=0, topic="q"):
    """Prompts, with candidates made of a, b and c if any."""
    chance = random.Random(seed)
    rows = [{"prompt": f"{topic}{number}"} for number in range(size)]
    return [row | {"candidates": [letters(chance) for _ in range(candidates)]} for row in rows] if candidates else rows


def pairs(letter="a", size=60, seed=0):
    """The reply with more of `letter` is chosen."""
    chance, rows = random.Random(seed), []
    while len(rows) < size:
        worse, better = sorted((letters(chance), letters(chance)), key=lambda text: text.count(letter))
        if better.count(letter) > worse.count(letter) + 1:
            rows.append({"prompt": f"p{seed}-{len(rows)}", "chosen": better, "rejected": worse})
    return rows


def yes_no(letter="a", size=60):
    """Ratings that say whether a reply has four of `letter` or more."""
    rows = [(row["prompt"], reply) for row in pool(size, topic="r") for reply in row["candidates"]]
    return [{"prompt": prompt, "response": reply, "rating": reply.count(letter) > 3} for prompt, reply in rows]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def logits(network, ids=(1, 50, 60, 70, 80)):
    """For one row, on the CPU wherever the model is."""
    return network(torch.tensor([ids], device=network.device)).logits.cpu()


def plain_log_prob(network, prompt_ids, reply_ids):
    """The twin of every fast path: one row, no mask, all logits."""
    of_reply = logits(network, prompt_ids + reply_ids)[0, len(prompt_ids) - 1 : -1]
    return of_reply.log_softmax(1)[range(len(reply_ids)), reply_ids].sum()


def in_range(low, high):
    return lambda prompts, responses: [sum(low <= letter <= high for letter in response) for response in responses]


# Text that a page, a terminal or a spreadsheet might take for something else.
HOSTILE = [
    "</script><script>document.title = 'broken'</script>",
    '<img src="missing.png" onerror="document.title = 1"> & {{ 7 * 7 }} <!--',
    "\x1b[2J\x1b]0;title\x07[bold red]hi",
    '=HYPERLINK("a", "b")',
    "+1, -2; @3",
    "'quoted' and \"doubly\",\non two lines",
    "007",
]


def distill_and_signal_writes(config, semaphore):
    """For a child process: save a checkpoint at every step, and signal as each write begins."""
    scratch = tempfile.TemporaryDirectory

    def signalled(**options):
        semaphore.release()
        return scratch(**options)

    with (
        patch("tempfile.TemporaryDirectory", signalled),
        patch("align_mol.checkpoint.SECONDS_BETWEEN_SAVES", 0),
    ):
        align_mol.distill(config)
        while True:  # finished early, so it waits for its death
            semaphore.release()
            time.sleep(0.01)
