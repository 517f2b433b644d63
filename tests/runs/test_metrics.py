from tmn_ref.runs.metrics import get_score


def test_a_score_is_the_latest_at_that_number_of_classes():
    rows = [{"classes_seen": n, "accuracy": score} for n, score in [(2, 90), (3, 70), (3, 80)]]
    assert [get_score({"tasks": rows}, n) for n in (1, 2, 3)] == [None, 90, 80]
