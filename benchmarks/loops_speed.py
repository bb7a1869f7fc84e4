"""Parallel loops: one worker against Numba and scikit-surprise, which must be installed."""

from collections.abc import Callable, Mapping
from statistics import median

import numba

from benchmarks.loops_harness import FACTOR_COUNT, PASS_COUNT, load_split_ratings, measure_seconds
from benchmarks.results import Target, format_spread, publish_results
from rackline import loops
from workloads.examples import factorise
from workloads.examples.factorise import LEARNING_RATE, WEIGHT_DECAY, update_factors


def measure_interleaved(
    functions: Mapping[str, Callable[[], object]], repeats: int
) -> dict[str, list[float]]:
    """Time `functions` in interleaved rounds, so that drift in machine speed affects all equally."""
    rounds = [[measure_seconds(function) for function in functions.values()] for _ in range(repeats)]
    return dict(zip(functions, map(list, zip(*rounds, strict=True)), strict=True))


_compiled_update = numba.njit(update_factors, fastmath=True, inline="always")


@numba.njit(fastmath=True)
def run_numba_baseline(rows, columns, ratings, users, items, user_bias, item_bias):
    for index in range(len(ratings)):
        _compiled_update(rows[index], columns[index], ratings[index], users, items, user_bias, item_bias)


def update_rows(user, item, rating, users, items, user_bias, item_bias):
    error = rating - user_bias[user] - item_bias[item] - users[user] @ items[item]
    user_bias[user] += LEARNING_RATE * (error - WEIGHT_DECAY * user_bias[user])
    item_bias[item] += LEARNING_RATE * (error - WEIGHT_DECAY * item_bias[item])
    user_factor = users[user].copy()
    users[user] += LEARNING_RATE * (error * items[item] - WEIGHT_DECAY * user_factor)
    items[item] += LEARNING_RATE * (error * user_factor - WEIGHT_DECAY * items[item])


def main() -> None:
    import pandas
    import surprise

    training, validation = load_split_ratings()
    frame = pandas.DataFrame({"user": training.row, "item": training.col, "rating": training.data})
    trainset = surprise.Dataset.load_from_df(
        frame, surprise.Reader(rating_scale=(-9, 9))
    ).build_full_trainset()
    svd = surprise.SVD(
        n_factors=FACTOR_COUNT,
        n_epochs=PASS_COUNT,
        lr_all=LEARNING_RATE,
        reg_all=WEIGHT_DECAY,
        random_state=0,
    )
    models: dict[str, dict] = {}

    def build_trainer(name: str, run_pass: Callable[..., None]) -> Callable[[], None]:
        def train() -> None:
            models[name] = factorise.create_model(training.shape, FACTOR_COUNT)
            for _ in range(PASS_COUNT):
                run_pass(**models[name])

        train()
        return train

    passes = {
        "Numba, by hand": lambda **model: run_numba_baseline(*training.coords, training.data, **model),
        "Rackline": loops.parallel_for(over=training, fastmath=True)(update_factors),
        "Rackline, without `fastmath`": loops.parallel_for(over=training)(update_factors),
        "Rackline, written with whole rows": loops.parallel_for(over=training)(update_rows),
    }
    fits = {"scikit-surprise": lambda: svd.fit(trainset)} | {
        name: build_trainer(name, train_pass) for name, train_pass in passes.items()
    }
    times = measure_interleaved(fits, 7)
    rmse = {name: factorise.build_rmse_evaluator(validation)(model) for name, model in models.items()}
    cases = zip(validation.row, validation.col, validation.data, strict=True)
    rmse["scikit-surprise"] = surprise.accuracy.rmse(svd.test(cases), verbose=False)
    speedups = {name: median(times["scikit-surprise"]) / median(samples) for name, samples in times.items()}
    overhead = speedups["Numba, by hand"] / speedups["Rackline"] - 1
    relative_error = rmse["Rackline"] / rmse["scikit-surprise"] - 1
    publish_results(
        "loops-speed",
        title="Parallel loops: one worker",
        method=f"The same model and ratings, fitted 7 times in turn for {PASS_COUNT} passes, initialisation "
        "included and compilation not. scikit-surprise's SVD has the same step size and penalty; it "
        "computes in float64 and the others in float32. The limit is the same loop in Numba with "
        "`fastmath`. Median (range).",
        rows=[
            {
                "Method": name,
                "ms a pass": format_spread(samples, 1000 / PASS_COUNT, 2),
                "Speed": f"{speedups[name]:.1f}x",
                "Held-out RMSE": f"{rmse[name]:.4f}",
            }
            for name, samples in times.items()
        ],
        targets=[
            Target(
                "A pass against scikit-surprise",
                "at least 2x at equal RMSE",
                f"{speedups['Rackline']:.1f}x, RMSE {relative_error:+.2%}",
                speedups["Rackline"] >= 2 and relative_error <= 0.01,
            ),
            Target("Time against Numba by hand", "within 20%", f"{overhead:+.0%}", overhead <= 0.2),
        ],
    )


if __name__ == "__main__":
    main()
