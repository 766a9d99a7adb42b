"""Describes how much the clients' classes differ, in figures that compare with a paper's."""

import numpy as np

from fedssl.data.images import UNLABELLED
from fedssl.data.partitions.base import Assignment, Partition
from fedssl.data.partitions.shifts import LabelSkew


def describe_skew(
    partition: Partition | Assignment, assignment: Assignment, labels: np.ndarray
) -> str:
    """Returns the clients' sizes and, where there are labels, how much one class dominates each."""
    sizes = sorted(map(len, assignment.members))
    span = f"{sizes[0]:,}" if sizes[0] == sizes[-1] else f"{sizes[0]:,} to {sizes[-1]:,}"
    sentences = [f"A client holds {span} images."]
    labels_by_client = [
        client_labels[client_labels != UNLABELLED]
        for client_labels in (labels[rows] for rows in assignment.members)
    ]
    class_sizes = np.bincount(np.concatenate(labels_by_client))
    if (classes := np.count_nonzero(class_sizes)) > 1:
        share = np.mean(
            [
                np.bincount(client_labels).max() / len(client_labels)
                for client_labels in labels_by_client
                if len(client_labels)
            ]
        )
        sentences.append(
            f"Its largest class is {share:.0%} of its labels on average, against "
            f"{class_sizes.max() / class_sizes.sum():.0%} in all the data."
        )
    if isinstance(partition, LabelSkew) and classes:
        # Images without a label are drawn as one more class.
        per_class = partition.alpha / len(np.unique(labels))
        sentences.append(
            f"--partition.alpha {partition.alpha:g} is Dirichlet {per_class:.3g} for each class "
            "on average, as papers give it."
        )
    return " ".join(sentences)
