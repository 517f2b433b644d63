"""python -m tmn_ref.evaluate RUN DIR: score a trained model on class directories."""

from collections import Counter
from pathlib import Path

from .cli import Parser, add_model_arguments, exit_on_user_error, load_model, parse_probability
lazy from .data.directories import load_test_directory
lazy from .method.classifier import compute_max_probabilities

REPORTED_CONFUSION_COUNT = 5
DEFAULT_MIN_CONFIDENCE = 0.5
OUTCOME_DESCRIPTIONS = {
    "unknown": "images of unknown classes",
    "incorrect": "incorrect predictions",
    "correct": "correct predictions",
}


def main(argv: list[str] | None = None) -> None:
    parser = Parser("evaluate", "RUN DIR", "Score a trained model on class directories.")
    add_model_arguments(parser)
    parser.add_argument(
        "directory", type=Path, help="Class directories, or train/ with test/ or val/."
    )
    parser.add_argument(
        "--min-confidence",
        type=parse_probability,
        default=None,
        metavar="P",
        help="Report how many images a confidence under P rejects. (default: 0.5, if there are "
        "classes that the model has not learned)",
    )
    args = parser.parse_args(argv)
    model = load_model(args)
    names = [str(label) for label in model.classes]
    threshold = DEFAULT_MIN_CONFIDENCE if args.min_confidence is None else args.min_confidence
    confusion_counts, outcome_counts = Counter[tuple[str, str]](), Counter[tuple[str, bool]]()
    test = load_test_directory(args.directory, model.build_reader(), print)
    for name, images in test.items():
        confidences, indices = compute_max_probabilities(model.compute_probabilities(images)).max(1)
        for confidence, index in zip(confidences.tolist(), indices.tolist(), strict=True):
            outcome = "unknown"
            if name in names:
                confusion_counts[name, names[index]] += 1
                outcome = "correct" if name == names[index] else "incorrect"
            outcome_counts[outcome, confidence < threshold] += 1
    if confusion_counts:
        print(format_report(confusion_counts, names))
    if unknown_names := [name for name in test if name not in names]:
        print(f"Not in the accuracy, as the model has not learned them: {', '.join(unknown_names)}")
    if unknown_names or args.min_confidence is not None:
        print(format_rejections(outcome_counts, threshold))


def format_rejections(outcome_counts: Counter[tuple[str, bool]], threshold: float) -> str:
    """From the count of each (outcome, whether it is rejected)."""
    lines = [f"A confidence under {threshold} rejects:"]
    for outcome, description in OUTCOME_DESCRIPTIONS.items():
        rejected_count = outcome_counts[outcome, True]
        if total := rejected_count + outcome_counts[outcome, False]:
            percentage = 100 * rejected_count / total
            lines.append(f"{percentage:6.2f}%  {rejected_count:5} of {total:<5}  {description}")
    return "\n".join(lines)


def format_report(confusion_counts: Counter[tuple[str, str]], names: list[str]) -> str:
    """From the count of each (true class, prediction)."""
    totals = Counter[str]()
    for (name, _), count in confusion_counts.items():
        totals[name] += count
    correct_count = sum(confusion_counts[name, name] for name in totals)
    lines = [
        f"Accuracy {100 * correct_count / totals.total():.2f}%: {correct_count:,} of "
        f"{totals.total():,} images, in {len(totals)} of the model's {len(names)} classes"
    ]
    for name in names:
        correct, total = confusion_counts[name, name], totals[name]
        score = (
            f"{100 * correct / total:6.2f}%  {correct:5} of {total:<5}" if total else "no images"
        )
        lines.append(f"{score:23}  {name}")
    errors = [(pair, count) for pair, count in confusion_counts.most_common() if pair[0] != pair[1]]
    if errors:
        lines.append("The most frequent confusions:")
    for (name, prediction), count in errors[:REPORTED_CONFUSION_COUNT]:
        lines.append(f"{count:7}  {name} predicted as {prediction}")
    return "\n".join(lines)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
