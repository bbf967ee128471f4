"""Steps an engine by hand, and keeps each proposal with the text that it followed."""

from dataclasses import dataclass

from tests.methods.pairs import FEW_TOKENS
from tests.support import engines
from tests.support.line import LINE


@dataclass
class Served:
    answers: list
    proposals: list
    """Pairs of a known text and the draft tokens after it."""
    states: list
    """Each row of aux states that the target gave."""

    def accepted(self, reference):
        """How many tokens of each proposal were right."""
        texts = [p + a for p, a in zip(reference["prompts"], reference["answers"], strict=True)]
        for known, draft in self.proposals:
            rest = next(text[len(known) :] for text in texts if text[: len(known)] == known)
            yield next(
                (n for n, token in enumerate(draft) if rest[n : n + 1] != [token]), len(draft)
            )


def serve(pair, speculative_config, start=engines.start, **engine_args):
    """Call it in an `isolated` process, or on a simulated platform."""
    import torch
    from vllm import SamplingParams

    if LINE < "0.35":  # Their first runner gives the draft a wrong token at the end of a chunk.
        engine_args.setdefault("max_num_batched_tokens", engines.SMALL["max_model_len"])
    llm = start(pair, speculative_config, async_scheduling=False, **engine_args)
    engine, states, reference = llm.llm_engine, [], pair.reference
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)

    def keep_states(model, args, output):
        if isinstance(output, tuple):
            states.extend(torch.cat(output[1], dim=-1).tolist())

    llm.apply_model(engines.route_in_float32)
    llm.apply_model(lambda model: model.register_forward_hook(keep_states) and None)
    allowed = None if reference["proposals"] or "model" in speculative_config else FEW_TOKENS
    length = len(reference["answers"][0])
    greedy = SamplingParams(
        temperature=0, max_tokens=length, detokenize=False, allowed_token_ids=allowed
    )
    for index, prompt in enumerate(reference["prompts"]):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, greedy)
    answers, proposals = {}, []
    while engine.has_unfinished_requests():
        for output in engine.step():
            answers[output.request_id] = tokens = list(output.outputs[0].token_ids)
            if not output.finished:
                known = output.prompt_token_ids + tokens
                proposals.append((known, proposed(engine, runner, output.request_id)))
    return Served([answers[each] for each in sorted(answers)], proposals, states)


def proposed(engine, runner, name):
    requests = engine.engine_core.engine_core.scheduler.requests
    [inner] = (each for each in requests if each.partition("-")[0] == name)
    if states := getattr(runner, "req_states", None):  # The second runner keeps them to itself.
        return states.draft_tokens[states.req_id_to_index[inner]].tolist()
    return list(requests[inner].spec_token_ids)
