"""The metrics of results.json: their schema, their computation, and their terminal output.

Accuracies are in percent, from one head over all classes so far, or None without test images.
"""

import statistics
from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict

from ..data.inputs import ImagesByClass
from ..method.classifier import compute_max_probabilities
from ..method.generator import GrowingGenerator
from ..model import Model
from .paper_results import REPORTED_CLASS_COUNTS, TABLE1, is_comparable_to_paper

RESULTS_FORMAT_VERSION = 1
LOSS_CURVE_POINT_COUNT = 20


class Scores(TypedDict):
    accuracy: float | None
    top5: float | None
    aux_accuracy: float | None
    classifier_accuracy: float | None
    task_accuracies: list[float | None]
    classes_seen: int
    test_images: int
    not_evaluated: list[str]
    generator_parameters: int


class TaskResult(Scores):
    classes: list[str]
    seconds: float
    losses: NotRequired[dict[str, list[float | None]]]  # see `compute_loss_curves`


class Environment(TypedDict):
    device: str
    backend: str
    torch: str
    threads: int


class Results(TypedDict):
    format: int
    dataset: str
    validate: bool
    protocol: str | None  # see `paper_results.identify_protocol`
    config: dict[str, Any]
    environment: Environment
    tasks: list[TaskResult]
    average_accuracy: NotRequired[float | None]
    forgetting: NotRequired[float | None]
    layers: NotRequired[dict[str, dict[str, float]]]  # Tables 3 and 4 add it, in memory


def evaluate_model(model: Model, test: ImagesByClass) -> Scores:
    """Accuracies over those of the model's classes that have test images."""
    correct_counts: dict[str, dict[str, int]] = {}  # by class, then by predictor
    for index, name in enumerate(model.classes):
        if name in test:
            probabilities = model.compute_probabilities(test[name])
            combined = compute_max_probabilities(probabilities)
            predictions = {key: values.argmax(1) for key, values in probabilities.items()}
            predictions["combined"] = combined.argmax(1)
            predictions["top5"] = combined.topk(min(5, len(model.classes))).indices
            correct_counts[name] = {key: int((x == index).sum()) for key, x in predictions.items()}

    def compute_accuracy(predictor: str, names: Iterable[str] = correct_counts) -> float | None:
        names = [name for name in names if predictor in correct_counts.get(name, ())]
        total = sum(len(test[name]) for name in names)
        return (
            100 * sum(correct_counts[name][predictor] for name in names) / total if total else None
        )

    return Scores(
        accuracy=compute_accuracy("combined"),
        top5=compute_accuracy("top5"),
        aux_accuracy=compute_accuracy("aux"),
        classifier_accuracy=compute_accuracy("classifier"),
        task_accuracies=[compute_accuracy("combined", task) for task in model.tasks],
        classes_seen=len(model.classes),
        test_images=sum(len(test[name]) for name in correct_counts),
        not_evaluated=[name for name in model.classes if name not in correct_counts],
        generator_parameters=count_parameters(model.networks.generator),
    )


def count_parameters(generator: GrowingGenerator) -> int:
    tensors = [t for task in generator.tasks for t in task.task_layers.state_dict().values()]
    return sum(t.numel() for t in generator.weights + tensors if t.is_floating_point())


def compute_loss_curves(steps: list[dict[str, float]]) -> dict[str, list[float | None]]:
    """Each loss's mean over up to 20 equal parts of a task. None where it was not trained."""
    count = min(LOSS_CURVE_POINT_COUNT, len(steps))
    parts = [steps[len(steps) * i // count : len(steps) * (i + 1) // count] for i in range(count)]

    def compute_mean(name: str, part: list[dict[str, float]]) -> float | None:
        values = [step[name] for step in part if name in step]
        return round(statistics.fmean(values), 5) if values else None

    names = sorted({name for step in steps for name in step})
    return {name: [compute_mean(name, part) for part in parts] for name in names}


def get_score(results: Results, class_count: int, key: str = "accuracy") -> float | None:
    """The last score with this many classes, if a task ended there."""
    tasks: list[Any] = results["tasks"]
    return next((task[key] for task in tasks[::-1] if task["classes_seen"] == class_count), None)


def compute_average_accuracy(results: Results) -> float | None:
    """Average incremental accuracy: the mean, over tasks, of the accuracy after each."""
    scores = [task["accuracy"] for task in results["tasks"] if task["accuracy"] is not None]
    return statistics.mean(scores) if scores else None


def compute_forgetting(results: Results) -> float | None:
    """The mean decrease of each earlier task's accuracy, from its best to its last."""
    *earlier_rows, last_row = (task["task_accuracies"] for task in results["tasks"])
    decreases = []
    for index, last in enumerate(last_row):
        scores = [x for row in earlier_rows for x in row[index : index + 1] if x is not None]
        if scores and last is not None:
            decreases.append(max(scores) - last)
    return statistics.mean(decreases) if decreases else None


def format_task_result(task_number: int, task_count: int, result: TaskResult) -> str:
    scores = {
        "accuracy": result["accuracy"],
        "D'": result["aux_accuracy"],
        "C": result["classifier_accuracy"],
    }
    parts = [f"{name} {score:6.2f}%" for name, score in scores.items() if score is not None]
    columns = [
        f"task {task_number:{len(str(task_count))}}/{task_count}",
        *(parts or ["not evaluated"]),
        f"G {result['generator_parameters']:9,}",
        f"{result['seconds']:5.1f} s",
        format_truncated_list(result["classes"]),
    ]
    return "  ".join(columns)


def format_summary(results: Results) -> str:
    """A5 and A10, or the dataset's equivalents, beside the paper's."""
    dataset, last, config = results["dataset"], results["tasks"][-1], results["config"]
    encoder, paper_scores = config.get("encoder", "pixels"), {}
    if is_comparable_to_paper(results):
        paper_scores = dict(
            zip(REPORTED_CLASS_COUNTS[dataset], TABLE1["tmn"][dataset], strict=True)
        )
    lines = []
    for class_count in sorted({*paper_scores, last["classes_seen"]}):
        if (accuracy := get_score(results, class_count)) is not None:
            line = f"A{class_count:<3} {accuracy:6.2f}%"
            line += "" if encoder == "pixels" else f" replaying {encoder} features"
            if class_count in paper_scores:
                line += f"   paper's TMN {paper_scores[class_count]:.2f}%"
                line += ", on the original images; these are a copy" * (
                    results["protocol"] == "copy"
                )
            lines.append(line)
    if last["not_evaluated"]:
        evaluated_count = last["classes_seen"] - len(last["not_evaluated"])
        lines.append(
            f"The score covers {evaluated_count} of {last['classes_seen']} classes, from "
            f"{last.get('test_images', 'their')} test images. "
            f"Not evaluated, for lack of any: {format_truncated_list(last['not_evaluated'])}"
        )
    if config["exemplars"]:
        name = config["method"].upper().replace("DGMW", "DGMw")
        lines.append(f"{name}-R: model.pt stores {config['exemplars']} real images a class")
    average, forgetting = compute_average_accuracy(results), compute_forgetting(results)
    if None not in (average, forgetting):
        lines.append(
            f"Average incremental accuracy {average:.2f}%, forgetting {forgetting:.2f} points"
        )
    return "\n".join(lines)


def format_truncated_list(names: list[str], limit: int = 10) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")
