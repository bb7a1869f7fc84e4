"""Parallel loops: the held-out error on 8 workers, against serial and data-parallel training."""

from collections.abc import Callable
from typing import Any

from benchmarks.loops_harness import FACTOR_COUNT, PASS_COUNT, load_split_ratings, run_workers
from benchmarks.results import Plot, Target, publish_results
from rackline import loops
from workloads.examples import factorise
from workloads.examples.factorise import update_factors

DIVERGENCE_RMSE = 2


def update_sample(index, rows, columns, ratings, users, items, user_bias, item_bias):
    update_factors(rows[index], columns[index], ratings[index], users, items, user_bias, item_bias)


def measure_rmse_curves(training: Any, validation: Any) -> dict[str, list[float]]:
    rmse = factorise.build_rmse_evaluator(validation)
    train_pass = loops.parallel_for(over=training, fastmath=True)(update_factors)
    sample_loop = loops.parallel_for(over=training.nnz, fastmath=True)(update_sample)

    def build_data_parallel_pass(**buffer_options: Any) -> Callable[[dict], None]:
        return lambda model: sample_loop(
            *training.coords,
            training.data,
            *(loops.WriteBuffer(array, **buffer_options) for array in model.values()),
        )

    methods = {"Rackline": lambda model: train_pass(**model)}
    if loops.workers().count > 1:
        methods["Data-parallel, models averaged each pass"] = build_data_parallel_pass(combine="mean")
        methods["Data-parallel, changes summed each pass"] = build_data_parallel_pass()
        methods["Data-parallel, changes summed 16 times a pass"] = build_data_parallel_pass(merges=16)
    results: dict[str, list[float]] = {}
    for name, run_pass in methods.items():
        model = factorise.create_model(training.shape, FACTOR_COUNT)
        for _ in range(PASS_COUNT):
            run_pass(model)
            results.setdefault(name, []).append(rmse(model))
            if not results[name][-1] < DIVERGENCE_RMSE:
                break
    return results


def main() -> None:
    data = load_split_ratings()
    results = {
        "Serial": measure_rmse_curves(*data)["Rackline"],
        **run_workers(8, measure_rmse_curves, *data)[0],
    }
    relative_errors = {name: curve[-1] / results["Serial"][-1] - 1 for name, curve in results.items()}
    publish_results(
        "loops-convergence",
        title="Parallel loops: matrix factorisation on 8 workers",
        method=f"Held-out RMSE on MovieLens (90,003 training and 10,001 held-out ratings), {FACTOR_COUNT} "
        "factors, with one seed and step size for all. Data-parallel workers each take a random "
        "eighth of the ratings and a copy of the model, and all-reduce the whole of it at each merge. "
        "Rackline gathers the model once a pass, and rotates the users' part. The runs are deterministic.",
        rows=[
            {
                "Method": name,
                **{
                    f"Pass {index}": f"{curve[index - 1]:.4f}" if index <= len(curve) else ""
                    for index in (1, 5, PASS_COUNT)
                },
                "Against serial": f"{relative_errors[name]:+.2%}"
                if curve[-1] < DIVERGENCE_RMSE
                else "diverges",
            }
            for name, curve in results.items()
        ],
        targets=[
            Target(
                "RMSE against serial",
                "within 1%",
                f"{relative_errors['Rackline']:+.2%}",
                abs(relative_errors["Rackline"]) <= 0.01,
            )
        ],
        plot=Plot(
            "Pass",
            "Held-out RMSE",
            {name: list(enumerate(curve, 1)) for name, curve in results.items() if max(curve) < 1.2},
        ),
    )


if __name__ == "__main__":
    main()
