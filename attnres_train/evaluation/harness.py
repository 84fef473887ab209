"""The model as lm-evaluation-harness sees it. Prompts are cut and stopped as by its Hugging Face back end.

Only rank 0 runs the harness, so data is fetched and generated code is executed once. The others serve its requests.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any
from unittest.mock import patch

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tabulate import tabulate
from tqdm import tqdm

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.evaluation.scoring import Question, score
from attnres_train.evaluation.tasks import Tasks, blank_request
from attnres_train.inference.generation import Generator, Request
from attnres_train.inference.launch import batched, copies, share

Work = Callable[[Generator, Sequence[Any]], list[Any]]  # a batch -> its results


def run_tasks(generator: Generator, tasks: Tasks | None, batch: int, limit: int | None) -> dict[str, Any]:
    """All ranks call this together. Rank 0 alone has the tasks, and gets the harness's results."""
    control = generator.model.groups.control
    results = {}
    failure: Exception | None = None
    if tasks:
        try:
            results = _evaluate(Adapter(generator, batch, tasks.length), tasks, limit)
        except (InputError, RunError) as error:
            failure = error
        control.from_rank(0, None)  # no more work
    else:
        _serve(generator)
    with control.error_guard():
        if failure:
            raise failure
    return results


def _evaluate(adapter: "Adapter", tasks: Tasks, limit: int | None) -> dict[str, Any]:
    try:
        # The harness asks git for a commit that we do not keep, and outside a repository git complains on stderr.
        with patch("lm_eval.evaluator.get_git_commit_hash", lambda: None):
            results: dict[str, Any] = simple_evaluate(
                adapter,
                tasks=tasks.specs,
                task_manager=tasks,
                limit=limit,
                log_samples=False,
                confirm_run_unsafe_code=tasks.allows_code,
            )
    except Exception as error:  # a task's templates, filters and metrics raise anything
        if isinstance(error, InputError | RunError) or adapter.is_running_the_model:
            raise
        raise tasks.failure("run", error, "Check the task's file against its data.") from None
    kept = {key: results[key] for key in ("results", "n-shot", "n-samples", "versions", "lm_eval_version")}
    return {"seq_len": tasks.length} | kept | {"requests": adapter.requests, "cut_prompts": adapter.cut_prompts}


def _serve(generator: Generator) -> None:
    """The other ranks' half of `Adapter._ask`."""
    groups = generator.model.groups
    order: tuple[Work, list[Sequence[Any]]] | None = None
    while order := groups.control.from_rank(0, order):
        work, batches = order
        with suppress(InputError, RunError):  # rank 0 has got the same error, and hands it out in the end
            share(groups, batches, partial(work, generator))


def format_scores(report: dict[str, Any]) -> str:
    """The harness's own table can lose its headings."""
    rows = [["task", "shots", "metric", "value", "stderr"]]
    for task, scores in report["results"].items():
        for key, value in scores.items():
            metric, _, filter_ = key.partition(",")
            if filter_ and not metric.endswith("_stderr"):
                numbers = value, scores.get(f"{metric}_stderr,{filter_}", "N/A")
                cells = [task, str(report["n-shot"].get(task, "")), metric if filter_ == "none" else key]
                rows.append(
                    [*cells, *(f"{number:.4f}" if isinstance(number, float) else str(number) for number in numbers)]
                )
    table = tabulate(rows, "firstrow", "plain", disable_numparse=True)
    if cut := report.get("cut_prompts"):
        return (
            f"{table}\n{cut} of {report['requests']} prompts lost their beginning to fit the context. Raise --seq-len."
        )
    return table


class Adapter(TemplateLM):  # type: ignore[misc]
    """Answers the harness's requests, on all ranks."""

    def __init__(self, generator: Generator, batch: int, length: int) -> None:
        super().__init__()
        self._generator = generator
        self._batch = batch
        self._length = length
        self.is_running_the_model = False
        self.requests = 0
        self.cut_prompts = 0

    @property
    def eot_token_id(self) -> int:
        return self._generator.tokenizer.eod_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Training saw no special tokens but the end of a document."""
        return self._generator.tokenizer.ids_of(string)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """The harness would leave out what an answer has in a token that it shares with the prompt.

        Such a token is scored whole here. The other answers to that prompt then start at the same place, so that all
        pay alike for the prompt's end.
        """
        pairs = [request.args[:2] for request in requests]
        wholes = [self.tok_encode(prompt + answer) for prompt, answer in pairs]
        shared: dict[str, list[int]] = {}
        for (prompt, _), whole in zip(pairs, wholes, strict=True):
            ids = shared[prompt] if prompt in shared else self.tok_encode(prompt.rstrip())
            shared[prompt] = [
                token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(ids, whole, strict=False))
            ]
        cut = [
            (None, shared[prompt], whole[len(shared[prompt]) :])
            for (prompt, _), whole in zip(pairs, wholes, strict=True)
        ]
        for (_, answer), (_, _, ids) in zip(pairs, cut, strict=True):
            require(
                ids or not answer, f"The tokenizer has no tokens for the answer {answer!r:.40}, so it cannot be scored."
            )
        self.requests += len(requests)
        self.cut_prompts += sum(len(whole) > self._length + 1 for whole in wholes)
        return self._loglikelihood_tokens(cut)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each request is (its text, the context's ids, the continuation's ids)."""
        askers = defaultdict(list)
        for number, (_text, context, ending) in enumerate(requests):
            require(
                len(ending) <= self._length,
                f"An answer has {len(ending)} tokens, more than the context of {self._length}. Raise --seq-len.",
            )
            if ending:
                askers[tuple([*(context or [self.eot_token_id]), *ending][-self._length - 1 : -1])].append(number)
        order = sorted(askers, key=len, reverse=True)  # little padding, and a lack of memory shows at once
        questions = [Question(tokens, [requests[number][2] for number in askers[tokens]]) for tokens in order]
        numbers = [number for tokens in order for number in askers[tokens]]
        answers = dict(zip(numbers, self._ask(score, questions, "Scoring"), strict=True))
        return [answers.get(number, (0.0, True)) for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [self.tok_encode(request.args[0]) for request in requests]
        windows = [list(get_rolling_token_windows(ids, self.eot_token_id, self._length, 1)) for ids in texts]
        scores = iter(
            self._loglikelihood_tokens(
                [(None, *make_disjoint_window(w)) for text_windows in windows for w in text_windows]
            )
        )
        return [sum(next(scores)[0] for _ in text_windows) for text_windows in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        texts = {}
        for number, instance in enumerate(requests):
            request = self._request(number, instance)
            alike[request.sampling].append(request)
        for group in alike.values():
            group.sort(key=lambda request: (request.max_tokens, len(request.prompt)), reverse=True)
            for request, done in zip(group, self._ask(Generator.complete, group, "Generating"), strict=True):
                text = self._generator.tokenizer.decode(done.ids, skip_special_tokens=True)
                texts[request.number] = postprocess_generated_text(text, list(request.stops), None)
        return [texts[number] for number in range(len(requests))]

    def _request(self, number: int, instance: Any) -> Request:
        context, options = instance.args[:2]
        blank = blank_request(instance.task_name, options, self._length)
        ids = self.tok_encode(context)
        self.requests += 1
        self.cut_prompts += len(ids) + blank.max_tokens > self._length
        return replace(blank, prompt=ids[blank.max_tokens - self._length :], number=number)

    def _ask(self, work: Work, items: Sequence[Any], doing: str) -> list[Any]:
        groups = self._generator.model.groups
        results = []
        self.is_running_the_model = True
        for batches in tqdm(batched(batched(items, self._batch), copies(groups)), doing, disable=None):
            groups.control.from_rank(0, (work, batches))
            results += [
                result
                for batch_results in share(groups, batches, partial(work, self._generator))
                for result in batch_results
            ]
        self.is_running_the_model = False
        return results
