import torch
import torch.nn.functional as F

from tmn_ref.method.classifier import (
    GrowingLinear,
    compute_fisher_targets,
    compute_max_probabilities,
    distillation_loss,
)

STUDENT, TEACHER = torch.tensor([[0.2, 0.8]]), torch.tensor([[0.9, 0.1]])


def test_distillation_loss_is_equation_4_with_a_detached_teacher():
    student, teacher = STUDENT.log().requires_grad_(), TEACHER.log().requires_grad_()
    loss = distillation_loss(student, teacher)
    torch.testing.assert_close(loss, -(TEACHER * STUDENT.log()).sum())
    loss.backward()
    assert teacher.grad is None


def test_fisher_targets_give_equations_5_and_6():
    loss = F.cross_entropy(STUDENT.log(), compute_fisher_targets(torch.tensor([1]), TEACHER.log()))
    torch.testing.assert_close(loss, -STUDENT[0, 1].log() - (TEACHER * STUDENT.log()).sum())


def test_a_grown_head_keeps_its_old_outputs():
    head, features = GrowingLinear(3), torch.ones(1, 3)
    head.add_outputs(1)
    head.weight.data += 1
    head.bias.data += 2
    head.add_outputs(2)
    assert head(features).tolist() == [[5, 0, 0]]


def test_prediction_is_equation_10():
    both = {"aux": torch.tensor([[0.6, 0.4]]), "classifier": torch.tensor([[0.1, 0.9]])}
    torch.testing.assert_close(compute_max_probabilities(both), torch.tensor([[0.4, 0.6]]))
