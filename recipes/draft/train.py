"""Trains a draft on collected states, with the speculators library's model, loss and format.

Its own trainer needs a card, and reads only targets whose weights are named as Llama's are.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from safetensors.torch import load_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.eagle3.data import shift_batch
from speculators.proposals.greedy import GreedyTokenProposalConfig
from speculators.train.data import CollateFn
from transformers import AutoModelForCausalLM, LlamaConfig, get_linear_schedule_with_warmup

from vllm_accel.methods.aux_layers import default_ids

DRAFT_VOCABULARY, BATCH_TOKENS, UNROLLED_STEPS, LEARNING_RATE = 4096, 256, 2, 1e-3
FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")

Text = dict[str, torch.Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target")
    parser.add_argument("states", type=Path, help="the folder that collect wrote")
    parser.add_argument("draft", type=Path, help="a folder for the draft; it must not exist yet")
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()
    if arguments.draft.exists():
        parser.error(f"{arguments.draft} exists. Remove it, or name another folder.")
    texts = [_text(path) for path in sorted(arguments.states.glob("*.safetensors"))]
    if not texts:
        parser.error(f"{arguments.states} holds no states. Run recipes.draft.collect first.")

    torch.manual_seed(0)
    draft = _untrained(arguments.target, torch.cat([text["input_ids"] for text in texts]))
    draft.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    _train(draft, [batch for _ in range(arguments.epochs) for batch in _batches(texts)])

    del draft.verifier_norm  # the target's, and no part of a draft
    partial = arguments.draft.with_name(f"{arguments.draft.name}.partial-{os.getpid()}")
    draft.to(torch.bfloat16).save_pretrained(partial)
    partial.rename(arguments.draft)


def _text(path: Path) -> Text:
    saved = load_file(path)
    tokens, states = saved["token_ids"], saved["hidden_states"]
    return {
        "input_ids": tokens,
        "hidden_states": states[:, :-1].flatten(1),
        "verifier_last_hidden_states": states[:, -1],
        "loss_mask": torch.ones_like(tokens, dtype=torch.bool),
        "lengths": torch.tensor([len(tokens)]),
        "position_ids": torch.arange(len(tokens)),
    }


def _untrained(name: str, tokens: torch.Tensor) -> Any:
    """One layer as wide as the target, with its embeddings and its head for common tokens."""
    target = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    embeddings, head = target.get_input_embeddings().weight, target.get_output_embeddings().weight
    draft = Eagle3DraftModel(_config(name, target.config.get_text_config()))

    kept = tokens.bincount(minlength=len(head)).topk(DRAFT_VOCABULARY).indices.sort().values
    in_draft = torch.isin(torch.arange(len(head)), kept)
    draft.load_vocab_mappings(in_draft, kept - torch.arange(DRAFT_VOCABULARY))
    draft.embed_tokens.weight.data.copy_(embeddings)
    draft.lm_head.weight.data.copy_(head[kept])
    draft.verifier_lm_head.weight.data.copy_(head[kept])
    parts = dict(target.base_model.named_children())
    norms = [parts[each] for each in FINAL_NORMS if each in parts]
    if not norms:
        raise SystemExit(
            f"Add {name}'s final norm to FINAL_NORMS: it is one of {', '.join(parts)}."
        )
    draft.verifier_norm = norms[0].float()
    return draft


def _config(name: str, target: Any) -> Any:
    layer = LlamaConfig(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=2 * target.hidden_size,
        num_hidden_layers=1,
        num_attention_heads=target.hidden_size // 64,
        max_position_embeddings=target.max_position_embeddings,
        attn_implementation="sdpa",
    )
    return Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=DRAFT_VOCABULARY,
        norm_before_residual=True,
        norm_before_fc=True,
        eagle_aux_hidden_state_layer_ids=list(default_ids(target.num_hidden_layers)),
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=UNROLLED_STEPS)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=name, architectures=target.architectures),
        ),
    )


def _batches(texts: list[Text]) -> Iterator[list[Text]]:
    batch: list[Text] = []
    for index in torch.randperm(len(texts)).tolist():
        batch.append(texts[index])
        if _token_count(batch) >= BATCH_TOKENS:
            yield batch
            batch = []
    if batch:
        yield batch


def _token_count(batch: list[Text]) -> int:
    return sum(len(text["input_ids"]) for text in batch)


def _train(draft: Any, batches: list[list[Text]]) -> None:
    learnt = [weight for weight in draft.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(learnt, LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    loss_config = resolve_loss_config("kl_div", "eager")
    for step, texts in enumerate(track(batches, "Training")):
        collate = CollateFn(_token_count(texts), draft.hidden_size, 3, torch.float32, shift_batch)
        batch = {k: v.to(draft.device) for k, v in collate(texts).items() if torch.is_tensor(v)}
        with torch.autocast(draft.device.type, torch.bfloat16, enabled=_fast_in_bfloat16(draft)):
            _, loss, _ = draft(**batch, ttt_steps=UNROLLED_STEPS, loss_config=loss_config)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learnt, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 50 == 0:
            print(f"Step {step} of {len(batches)}: loss {loss.item():.2f}")


def _fast_in_bfloat16(draft: Any) -> bool:
    return draft.device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()


if __name__ == "__main__":
    main()
