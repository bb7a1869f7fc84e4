"""Parallel loops: a topic model against the lda package, which must be installed."""

import logging
from typing import Any

import numpy as np

from benchmarks.loops_harness import (
    measure_seconds,
    run_workers,
)
from benchmarks.results import Target, publish_results
from rackline import loops
from workloads.examples import topics

GIBBS_PASS_COUNT, TOPIC_COUNT = 300, 20


def run_gibbs_sampler(tokens: Any) -> tuple[float, list[float]]:
    model = topics.create_model(tokens, TOPIC_COUNT)
    train_pass = loops.parallel_for(over=tokens, fastmath=True)(topics.resample_topic)
    times = [
        measure_seconds(lambda seed=seed: train_pass(**model, seed=seed)) for seed in range(GIBBS_PASS_COUNT)
    ]
    return topics.compute_log_likelihood(model), times


def main() -> None:
    import lda.datasets

    logging.getLogger("lda").setLevel(logging.ERROR)
    counts = lda.datasets.load_reuters()
    baseline = lda.LDA(
        TOPIC_COUNT,
        GIBBS_PASS_COUNT,
        topics.DOCUMENT_TOPIC_PRIOR,
        topics.TOPIC_WORD_PRIOR,
        random_state=0,
        refresh=GIBBS_PASS_COUNT,
    )
    baseline_seconds = measure_seconds(lambda: baseline.fit(counts)) / GIBBS_PASS_COUNT
    results = {"lda package": (baseline.loglikelihood(), baseline_seconds)}
    for count in (1, 2, 4):
        score, times = run_workers(count, run_gibbs_sampler, topics.build_token_matrix(counts))[0]
        noun = "workers" if count > 1 else "worker"
        results[f"Rackline, {count} {noun}"] = score, float(np.mean(times[2:]))
    relative_errors = {name: 1 - score / baseline.loglikelihood() for name, (score, _) in results.items()}
    worst = max(relative_errors.values(), key=abs)
    publish_results(
        "loops-lda",
        title="Parallel loops: topic model",
        method=f"Collapsed Gibbs sampling of Reuters (84,010 tokens), {TOPIC_COUNT} topics, "
        f"{GIBBS_PASS_COUNT} passes, the same priors, one run each. "
        "Times are means without compilation. Four workers "
        "share the two cores: that row is there for its log-likelihood.",
        rows=[
            {
                "Method": name,
                "Log-likelihood": f"{score:,.0f}",
                "Against lda": f"{relative_errors[name]:+.2%}",
                "ms a pass": f"{pass_seconds * 1000:.1f}",
                "Speed": f"{baseline_seconds / pass_seconds:.1f}x",
            }
            for name, (score, pass_seconds) in results.items()
        ],
        targets=[
            Target("Log-likelihood against the lda package", "within 1%", f"{worst:+.2%}", abs(worst) <= 0.01)
        ],
    )


if __name__ == "__main__":
    main()
