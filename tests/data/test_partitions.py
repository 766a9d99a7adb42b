import numpy as np
import pytest
import torch
from helpers import long
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

import fedssl
from fedssl import (
    IID,
    ClassDirichlet,
    CovariateShift,
    JointShift,
    KClasses,
    LabelSkew,
    QuantitySkew,
    Shards,
    UsageError,
)
from fedssl.data import Assignment, BatchPlan, ImageSet
from fedssl.data.partitions.skew import describe_skew


def labelled(labels):
    return ImageSet(torch.empty(len(labels), 0, dtype=torch.uint8), torch.as_tensor(labels))


def concentration(values, members, bins=10):
    """The mean over clients of the chance that two of its images fall in the same bin."""
    counts = np.array([np.bincount(values[rows], minlength=bins) for rows in members])
    sizes = counts.sum(axis=1)
    return ((counts * (counts - 1)).sum(axis=1) / (sizes * (sizes - 1))).mean()


@given(
    st.sampled_from([LabelSkew, CovariateShift, JointShift, IID]),
    st.integers(1, 40),
    st.floats(-300, 300),
    st.lists(st.integers(-1, 12), min_size=79, max_size=300),
)
def test_partitions_are_complete_disjoint_and_equal(cls, clients, log_alpha, labels):
    options = {} if cls is IID else {"alpha": 10**log_alpha}
    members = cls(clients=clients, **options)(labelled([0, *labels])).members
    assert sorted(np.concatenate(members)) == list(range(len(labels) + 1))
    sizes = [len(rows) for rows in members]
    assert len(sizes) == clients
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize(
    "cls",
    [IID, LabelSkew, CovariateShift, JointShift, Shards, KClasses, QuantitySkew, ClassDirichlet],
)
def test_the_partition_follows_the_runs_seed_unless_it_has_its_own(cls):
    def order(run_seed, **options):
        return np.concatenate(
            cls(clients=5, **options)(labelled(np.arange(100) % 4), run_seed).members
        ).tolist()

    assert order(1) == order(1) != order(2)
    assert order(1, seed=7) == order(2, seed=7) == order(7)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [1e-9, 1, *long(0.1, 10, 1e9)])
def test_skew_has_the_dirichlet_moment_at_ten_thousand_clients(alpha):
    labels = np.arange(200_000) % 10
    assignment = JointShift(alpha, clients=10_000)(labelled(labels))
    expected = (alpha / 10 + 1) / (alpha + 1)
    assert concentration(labels, assignment.members) == pytest.approx(expected, abs=0.015)
    bins = (assignment.angles // 36).astype(int)
    assert concentration(bins, assignment.members) == pytest.approx(expected, abs=0.015)


def test_a_large_alpha_gives_every_client_the_class_prior():
    labels = (np.arange(40_000) % 10 == 0).astype(int)
    shares = [labels[rows].mean() for rows in LabelSkew(1e6, clients=10)(labelled(labels)).members]
    assert shares == pytest.approx([0.1] * 10, abs=0.03)


def test_covariate_shift_keeps_labels_iid_and_turns_each_image_by_its_angle():
    labels = np.arange(2000) % 10
    images = ImageSet(torch.randint(256, (2000, 3, 8, 8), dtype=torch.uint8), torch.tensor(labels))
    upright, assignment = images.pixels.clone(), CovariateShift(clients=20)(images)
    assert concentration(labels, assignment.members) == pytest.approx(0.1, abs=0.01)
    turned = assignment.apply(images.pixels)
    for row in (0, 700, 1999):
        expected = v2.functional.rotate(
            upright[row], assignment.angles[row], v2.InterpolationMode.BILINEAR
        )
        torch.testing.assert_close(turned[row], expected, atol=1, rtol=0)
    assert torch.equal(images.pixels, upright)


@given(
    st.sampled_from([QuantitySkew, ClassDirichlet]),
    st.integers(1, 40),
    st.floats(-300, 300),
    st.lists(st.integers(-1, 12), min_size=79, max_size=300),
)
def test_unequal_partitions_are_complete_and_leave_no_client_too_small(
    cls, clients, log_alpha, labels
):
    members = cls(10**log_alpha, clients=clients)(labelled([0, *labels])).members
    assert sorted(np.concatenate(members)) == list(range(len(labels) + 1))
    assert len(members) == clients
    assert min(map(len, members)) >= min(10, (len(labels) + 1) // clients)


@pytest.mark.parametrize(("cls", "groups"), [(QuantitySkew, 1), (ClassDirichlet, 10)])
def test_sizes_vary_as_the_dirichlet_says(cls, groups):
    labels, partition = np.arange(400_000) % 10, cls(0.5, min_size=2, clients=2000)
    members = partition(labelled(labels)).members
    sizes = np.array([len(rows) for rows in members])
    assert sizes.std() / sizes.mean() == pytest.approx((1999 / (groups * 1001)) ** 0.5, rel=0.08)
    assert (concentration(labels, members) > 0.2) == (cls is ClassDirichlet)


@pytest.mark.parametrize("cls", [Shards, KClasses])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_clients_hold_few_classes(cls, count):
    labels = np.arange(1000) % 10
    members = cls(count, clients=20)(labelled(labels)).members
    assert sorted(np.concatenate(members)) == list(range(1000))
    held = {len(set(labels[rows])) for rows in members}
    assert held == {count} if cls is KClasses else max(held) == count
    assert {len(rows) for rows in members} == {50}


def test_too_few_classes_to_cover_all_are_refused():
    with pytest.raises(UsageError, match="from 4 to 10"):
        KClasses(2, clients=3)(labelled(np.arange(100) % 10))


def test_impossible_partitions_name_the_flag():
    with pytest.raises(UsageError, match=r"--partition.clients 51.*at most 50"):
        IID(clients=51)(labelled([0] * 101))
    with pytest.raises(UsageError, match="needs labels"):
        LabelSkew(clients=2)(labelled([-1] * 10))


@given(st.integers(2, 200), st.integers(3, 70), st.integers(1, 3))
def test_epochs_drop_no_image_and_leave_none_alone(size, batch_size, epochs):
    plan = BatchPlan(batch_size, epochs)
    steps = plan.draw(np.arange(size), np.random.default_rng(0))
    assert np.bincount(np.concatenate(steps)).tolist() == [epochs] * size
    assert len(steps) == epochs * -(-size // batch_size)
    assert all(2 <= len(set(rows)) == len(rows) <= batch_size for rows in steps)
    assert plan.images_seen(size) == sum(map(len, steps))


@given(st.integers(2, 200), st.integers(2, 70), st.integers(1, 9))
def test_steps_are_exact_in_number_and_full(size, batch_size, count):
    plan = BatchPlan(batch_size, epochs=5, steps=count)
    steps = plan.draw(np.arange(size), np.random.default_rng(0))
    assert [len(set(rows)) for rows in steps] == [min(size, batch_size)] * count
    assert plan.images_seen(size) == sum(map(len, steps))


class Given(fedssl.Partition):
    def __init__(self, members):
        super().__init__(clients=2)
        self.members = members

    def assign(self, labels, rng):
        return self.members


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "members",
    [
        [[0, 1], [2, 3]],
        (range(2), torch.tensor([2, 3])),
        {0: {0, 1}, 1: {3, 2}},
        np.arange(4, dtype=np.uint8).reshape(2, 2),
        fedssl.Assignment([[0, 1], [2, 3]]),
    ],
)
def test_a_partition_may_return_plain_lists(members, data):
    found = Given(members)(data.train).members
    assert [(rows.tolist(), rows.dtype) for rows in found] == [([0, 1], int), ([2, 3], int)]


def test_overlapping_clients_get_a_notice(data):
    with pytest.warns(UserWarning, match="Given gives 2 images to several clients"):
        Given([[0, 1, 2], [1, 2, 3]])(data.train)


@pytest.mark.parametrize("members", [None, [0, 1], [[0.0, 1.0]], [[True]], [[0, 65]], [[-1, 0]]])
def test_what_is_no_list_of_rows_is_refused(members, data):
    with pytest.raises(fedssl.UsageError, match=r"Given\.assign"):
        Given(members)(data.train)


def test_the_skew_is_told_with_the_papers_alpha():
    held = Assignment([np.array([0, 1, 2, 3]), np.array([4, 5])])
    told = describe_skew(LabelSkew(alpha=1), held, np.array([0, 0, 0, 1, 2, 3]))
    assert "holds 2 to 4 images" in told
    assert "is 62% of its labels on average, against 50% in all" in told
    assert "--partition.alpha 1 is Dirichlet 0.25 for each class" in told
    assert describe_skew(IID(), held, np.full(6, -1)) == "A client holds 2 to 4 images."
