"""Tables of fit statistics and scores, with one column per model."""

from collections.abc import Sequence

from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.table import TextTable, format_name
from mpilin.model.targets import MultiTargetModel
from mpilin.report.reported_model import ReportedModel

# Summary keys in display order, each with its label and format spec.
_SUMMARY_FIELDS = {
    "rows": ("rows", ",.0f"),
    "features": ("features", ",.0f"),
    "targets": ("targets", ",.0f"),
    "nonzeros": ("non-zero coefficients", ",.0f"),
    "used": ("features used", ",.0f"),
    "leaves": ("leaves", ",.0f"),
    "l1": ("l1", ".6g"),
    "l2": ("l2", ".6g"),
    "standardize": ("columns standardised", ""),
    "delta": ("delta", ".6g"),
    "power": ("power", ".6g"),
    "dispersion": ("dispersion", ".6g"),
    "status": ("status", ""),
    "objective": ("objective", ".10g"),
    "gap": ("gap", ".2g"),
    "solver": ("solver", ""),
    "split": ("split", ""),
    "iterations": ("iterations", ",.0f"),
    "ranks": ("ranks", ",.0f"),
    "threads": ("threads per rank", ",.0f"),
}


def _format_fit_cells(model: Model) -> dict[str, str]:
    summary = {"features": model.features.count, **model.summary}
    cells = {"model": model.name}
    if isinstance(model, LinearModel) and len(model.coef) > 1:
        summary["used"] = model.coef.any(axis=0).sum()
    if isinstance(model, MultiTargetModel):
        summary |= {"targets": model.target_count, "l1": None, "l2": None}
    if isinstance(model, LinearModel | MultiTargetModel):
        summary |= model.parameters
    if summary.get("standardize") is not None:
        summary["standardize"] = "yes" if summary["standardize"] else "no"
    if len(summary.get("solvers") or ()) > 1:
        summary["solver"] = ", then ".join(summary["solvers"])
    cells |= {
        label: format(summary[key], format_spec)
        for key, (label, format_spec) in _SUMMARY_FIELDS.items()
        if summary.get(key) is not None
    }
    if seconds := summary.get("seconds"):
        cells["seconds"] = f"{seconds['total']:,.2f}"
    if memory := summary.get("peak_memory"):
        cells["memory per rank"] = f"{max(memory) / 1e6:,.0f} MB"
    return cells


def _build_comparison_table(
    headers: Sequence[str], columns: Sequence[dict[str, str]], order: Sequence[str]
) -> TextTable:
    present_labels = dict.fromkeys(label for column in columns for label in column)
    labels = dict.fromkeys([*(label for label in order if label in present_labels), *present_labels])
    return TextTable(["", *headers], [[label, *(column.get(label, "") for column in columns)] for label in labels])


def build_fit_table(reported_models: Sequence[ReportedModel]) -> TextTable:
    """Return a table of each model's dimensions, penalties, solver, convergence, time and memory."""
    order = ["model", *(label for label, _ in _SUMMARY_FIELDS.values())]
    return _build_comparison_table(
        [reported_model.title for reported_model in reported_models],
        [_format_fit_cells(reported_model.model) for reported_model in reported_models],
        order,
    )


def _format_score_cells(reported_model: ReportedModel) -> tuple[dict[str, str], dict[str, str]]:
    """Return the formatted scores of the model and of the null model, each keyed by row label."""
    model_cells: dict[str, str] = {}
    null_cells: dict[str, str] = {}
    for evaluation_set, metrics, null_metrics, *_ in reported_model.list_scores():
        model_cells |= {
            f"{evaluation_set} {name}": f"{value:.6g}" for name, value in metrics.items() if value is not None
        }
        null_cells |= {
            f"{evaluation_set} {name}": f"{null_metrics[name]:.6g}"
            for name in metrics
            if null_metrics.get(name) is not None
        }
    if held_out := reported_model.held_out:
        model_cells[f"{evaluation_set} rows"] = f"{held_out.row_count:,}"
        if held_out.unseen_count:
            model_cells[f"{evaluation_set} rows with an unseen label"] = f"{held_out.unseen_count:,}"
    return model_cells, null_cells


def build_score_table(reported_models: Sequence[ReportedModel]) -> TextTable:
    """Return a table of each model's scores; models with the same labels and rows share one null-model column."""
    columns, null_columns = map(list, zip(*map(_format_score_cells, reported_models), strict=True))
    headers = [reported_model.title for reported_model in reported_models]
    merged_null_column = {label: cell for null_column in null_columns for label, cell in null_column.items()}
    if not all(null_column.items() <= merged_null_column.items() for null_column in null_columns):
        headers = headers + [f"null model, for {title}" for title in headers]
        columns = columns + null_columns
    elif merged_null_column:
        headers = [*headers, "null model"]
        columns = [*columns, merged_null_column]
    labels = {label for column in columns for label in column}
    order = sorted(labels, key=lambda label: (label.split()[0], label.split()[1] != "rows", label))
    notes = [f"scored on {format_name(reported_models[0].data_names, 200)}"] if reported_models[0].held_out else []
    if any(reported_model.list_scores()[0].has_class_weights for reported_model in reported_models):
        notes.append("the fit's own scores use its class weights")
    if any(isinstance(reported_model.model, MultiTargetModel) for reported_model in reported_models):
        notes.append("means over the targets")
    if any(label.endswith("f1_micro") for label in labels):
        notes.append("f1_micro pools all labels; precision_at_K is the share of a row's top K labels that are correct")
    return _build_comparison_table(headers, columns, order)._replace(note="; ".join(notes))


def format_origin(model: Model) -> str:
    """Return the mpilin version and the command that produced `model`, or "" if no version is stored."""
    command = format_name(model.origin.get("command", "from Python"), 2000)
    return f"mpilin {model.origin['version']}: {command}" if "version" in model.origin else ""
