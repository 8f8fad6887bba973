"""Fit the matmul and attention models to measured kernels, and score them on shapes and GPUs left out of the fit.

python -m benchmarks.kernels            print the errors
python -m benchmarks.kernels --write    also write the coefficients that traincast ships, and the table of errors
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from benchmarks.doc_tables import show_table
from benchmarks.public_data import PUBLIC_DATA
from scipy.optimize import least_squares

from traincast.devices.catalogue import load_device
from traincast.devices.kernels import ANY_FAMILY, COEFFICIENTS, AttentionModel, Chip, MatmulModel

SOURCE = "Fitted by benchmarks/kernels.py to kernels measured in ai-dynamo/aiconfigurator@095f58a51c4c."
SHARES = {"efficiency", "memory_efficiency", "last_wave", "tail"}  # cannot pass one
NOISE = 0.05  # of a time's logarithm; larger errors count linearly
FAMILY_PULL = 0.35  # draws each family's coefficients to the common ones, and those weakly to their defaults
DEFAULT_PULL = 0.1
TRAINING_ROWS = 512  # fewer rows than this are inference's, and weigh half


@dataclass(frozen=True)
class Fit:
    kind: Any  # MatmulModel or AttentionModel
    families: list[str]
    logs: np.ndarray  # a row for each family, then the common one: the logarithm of a coefficient over its default

    def values(self, families: Any) -> np.ndarray:
        rows = pd.Index(self.families).get_indexer(families)  # an unknown family gives -1, the common row
        return np.exp(self.logs)[rows] * astuple(self.kind())

    def model(self, families: Any) -> Any:
        return self.kind(*self.values(families).T)


Predictor = Callable[[Any], np.ndarray]


def read(name: str, folder: Path = PUBLIC_DATA) -> pd.DataFrame:
    table = pd.read_csv(folder / f"kernels/{name}.csv")
    if "precision" not in table:
        table["precision"] = "bf16"
    devices = [load_device(gpu) for gpu in table.gpu]
    chips = pd.DataFrame(vars(Chip.of(*each)) for each in zip(devices, table.precision, strict=True))
    families = [str(device.compute_capability) for device in devices]
    return table.join(chips).assign(gpu=[device.name for device in devices], family=families, weight=1.0)


def _chip(table: pd.DataFrame) -> Any:
    return Chip(*(table[field.name].to_numpy() for field in fields(Chip)))


def matmul_predictor(table: pd.DataFrame) -> Predictor:
    chip, shape = _chip(table), table[["m", "k", "n"]].to_numpy(float).T
    return lambda model: model.seconds(chip, *shape, 1, 1.0)


def attention_predictor(table: pd.DataFrame) -> Predictor:
    chip, power = _chip(table), MatmulModel(picojoules=table.energy.to_numpy(), burst_s=table.burst_s.to_numpy())
    batch, heads, kv_heads, tokens, width = (
        table[["batch", "heads", "kv_heads", "sequence", "head_dim"]].to_numpy(float).T
    )
    shape = ((batch * heads, batch * kv_heads), (tokens, tokens), 2 * width)
    return lambda model: model.seconds(chip, power, *shape, True)


def _with_power(attention: pd.DataFrame, products: Fit) -> pd.DataFrame:
    model = products.model(attention.family)
    return attention.assign(energy=model.picojoules, burst_s=model.burst_s)


PREDICTORS = {MatmulModel: matmul_predictor, AttentionModel: attention_predictor}


def fit(kind: Any, table: pd.DataFrame) -> Fit:
    """Return the robust least-squares fit of log times, with each family's coefficients drawn to common ones."""
    families, names = sorted(set(table.family)), [field.name for field in fields(kind)]
    predict, measured = PREDICTORS[kind](table), np.log(table.ms.to_numpy() / 1e3)
    rows, weights = pd.Index(families).get_indexer(table.family), table.weight.to_numpy()
    defaults, shape = np.array(astuple(kind())), (len(families) + 1, len(names))
    pull = np.eye(shape[0]) * FAMILY_PULL
    pull[:, -1] = [-FAMILY_PULL] * len(families) + [DEFAULT_PULL]
    priors = np.kron(pull, np.eye(shape[1]))

    def misfit(logs: np.ndarray) -> np.ndarray:
        errors = np.log(predict(kind(*(np.exp(logs) * defaults)[rows].T))) - measured
        return weights * errors / (1 + (errors / NOISE) ** 2) ** 0.25

    def jacobian(flat: np.ndarray) -> np.ndarray:
        """A row depends on its own family alone, so one evaluation gives a coefficient's slope in all of them."""
        logs, slopes = flat.reshape(shape), np.zeros((len(table), *shape))
        base = misfit(logs)
        for column, step in enumerate(np.eye(shape[1]) * 1e-5):
            slopes[np.arange(len(table)), rows, column] = (misfit(logs + step) - base) / 1e-5
        return np.vstack([slopes.reshape(len(table), -1), priors])

    def residuals(flat: np.ndarray) -> np.ndarray:
        return np.concatenate([misfit(flat.reshape(shape)), priors @ flat])

    most = np.tile(np.where([name in SHARES for name in names], -np.log(defaults), np.inf), shape[0])
    found = least_squares(residuals, np.zeros(most.size), jacobian, bounds=(-np.inf, most), ftol=1e-3)
    return Fit(kind, families, found.x.reshape(shape))


def fit_both(matmul: pd.DataFrame, attention: pd.DataFrame) -> tuple[Fit, Fit]:
    """Attention shares the matmul's energy for a FLOP. Triton's kernel is slower than any that training uses."""
    products = fit(MatmulModel, matmul.assign(weight=np.where(matmul.m < TRAINING_ROWS, 0.5, 1.0)))
    flash = attention[attention.kernel != "triton"]
    return products, fit(AttentionModel, _with_power(flash, products))


def errors(fits: tuple[Fit, Fit], matmul: pd.DataFrame, attention: pd.DataFrame) -> pd.DataFrame:
    attention = _with_power(attention, fits[0])
    parts = []
    for found, table, kernel in zip(
        fits, (matmul, attention), ("matmul " + matmul.precision, "attention"), strict=True
    ):
        seconds = PREDICTORS[found.kind](table)(found.model(table.family))
        parts.append(
            pd.DataFrame(
                {"kernel": kernel, "gpu": table.gpu, "rows": table.get("m", 0), "error": seconds * 1e3 / table.ms - 1}
            )
        )
    return pd.concat(parts)


def left_out(matmul: pd.DataFrame, attention: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return each row's error under a fit to the rows that differ from it in `column`."""
    parts = []
    for value in sorted(set(matmul[column])):
        fits = fit_both(matmul[matmul[column] != value], attention[attention[column] != value])
        parts.append(errors(fits, matmul[matmul[column] == value], attention[attention[column] == value]))
    return pd.concat(parts)


def with_folds(table: pd.DataFrame, shape: list[str]) -> pd.DataFrame:
    """Deal shapes into three folds, so that a shape left out is left out on every GPU."""
    shapes = table.groupby(shape).ngroup()
    return table.assign(fold=np.random.default_rng(0).integers(3, size=shapes.max() + 1)[shapes])


def coefficients(fits: tuple[Fit, Fit], matmul: pd.DataFrame) -> dict[str, Any]:
    def rounded(found: Fit, family: str) -> dict[str, float]:
        return {name: float(f"{value[0]:.3g}") for name, value in asdict(found.model([family])).items()}

    least = {**matmul.groupby("family").picojoules.min(), ANY_FAMILY: matmul.picojoules.min()}
    families = {
        name: {"matmul": rounded(fits[0], name), "attention": rounded(fits[1], name), "least_picojoules": picojoules}
        for name, picojoules in least.items()
    }
    return {"source": SOURCE, "families": families}


def _row(title: str, table: pd.DataFrame) -> list[str]:
    kinds = (table.kernel != "attention", table.rows >= TRAINING_ROWS, table.kernel == "attention")
    return [title, *(f"{table.error[kind].median():.1f}%" for kind in kinds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true")
    write = parser.parse_args().write
    matmul = with_folds(read("matmul"), ["m", "k", "n"])
    attention = with_folds(read("attention"), ["batch", "sequence", "heads"])
    if write:
        COEFFICIENTS.write_text(json.dumps(coefficients(fit_both(matmul, attention), matmul), indent=1) + "\n")
    rows = [["Left out of the fit", "Products", f"Of {TRAINING_ROWS} rows or more", "Attention"]]
    for title, column in (("shapes", "fold"), ("the GPU", "gpu")):
        table = left_out(matmul, attention, column)
        table["error"] = table.error.abs() * 100
        print(f"\nMedian error in percent, with {title} left out of the fit")
        print(table.pivot_table("error", "gpu", "kernel", "median", margins=True).round(1).to_string(na_rep="-"))
        rows.append(_row(title.capitalize().replace("gpu", "GPU"), table))
    alone = matmul.groupby("family").gpu.unique()
    rows += [_row(f"Its whole family: `{gpus[0]}`", table[table.gpu == gpus[0]]) for gpus in alone if len(gpus) == 1]
    print()
    show_table("kernels", rows, write)


if __name__ == "__main__":
    main()
