"""A transform of the user's own, such as lightly's or torchvision's, as a run's views.

The encoder is measured and used on plain (not augmented) examples, so views must reach it on the
same scale. A transform is therefore tried before training. If it normalises, that is undone on each
view, and a new encoder takes the normalisation as its own. The network then sees exactly what the
transform returns, and sees plain examples normalised alike in the probe, in `predict` and after
export.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
import torchvision.transforms
import torchvision.transforms.v2
from PIL import Image
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from fedssl.data.facts import DataFacts
from fedssl.data.images import DataSpec, Normalisation
from fedssl.data.pixels import as_inputs
from fedssl.data.splits import ImageData
from fedssl.data.views import MOST_VIEWS, Crops, Views
from fedssl.errors import UsageError
from fedssl.options.sizes import Size, as_size, shape_text
from fedssl.options.user_code import import_named
from fedssl.runtime.devices import to_device
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seeded, stream

Transform = Callable[[Any], Any]

_NORMALISERS = torchvision.transforms.Normalize, torchvision.transforms.v2.Normalize
_TRIAL_EXAMPLES = 8
# The levels of the dark and the bright trial pictures, and how far outside 0..1 a view may lie.
_DARK, _BRIGHT, _MARGIN = (0, 50), (205, 256), 0.1
# The largest factor between the root mean squares of an array and of its typical view.
_MOST_RESCALING = 4


def views_for(given: Views | Transform | None, data: DataFacts) -> Views:
    """Returns the `Views` object that makes a run's augmented copies of this data.

    `given` is the user's `views` argument: a `Views`, a transform, or None for the default. A
    transform is tried on a few examples first, and wrapped in `TransformViews`.
    """
    views = given if isinstance(given, Views) else Views(transform=given)
    spec = data.spec()
    if isinstance(views, TransformViews) or views.transform is not None:
        return TransformViews.after_trial(views, spec, _trial_examples(data))
    if not spec.is_picture and type(views) is Views:
        raise UsageError(
            f"the built-in views are for pictures, and these are arrays of "
            f"{shape_text(spec.shape)}: give a transform of your own as --views.transform "
            "(views= in Python), or a --data.image_size to make pictures of them"
        )
    return views


@dataclass(frozen=True)
class _Caller:
    """Calls a transform on one stored example, and returns its views as an encoder takes them.

    Attributes:
        takes_pil: Whether the transform gets a PIL image, and not a float tensor.
        normalisation: The mean and std by which the transform normalises, if it does. That is
            undone on each view.
    """

    transform: Transform
    takes_pil: bool
    normalisation: Normalisation | None = None

    def __call__(self, example: Tensor) -> list[Tensor]:
        # Always a copy, since a transform may work in place.
        given = to_pil_image(example) if self.takes_pil else as_inputs(example).clone()
        result = self.transform(given)
        views = result if isinstance(result, list | tuple) else [result]
        return [self._as_input(view, example) for view in views]

    def _as_input(self, view: object, example: Tensor) -> Tensor:
        """Returns a view as float32 with its channels first, on the scale of a plain example."""
        if isinstance(view, Image.Image):
            view = pil_to_tensor(view)
        elif isinstance(view, np.ndarray):
            if self.takes_pil:  # what NumPy makes of a PIL image has its channels last
                view = np.atleast_3d(view).transpose(2, 0, 1)
            view = torch.from_numpy(view.copy())
        if not isinstance(view, Tensor):
            raise UsageError(
                f"the views' transform returned a {type(view).__name__}: return a tensor, an "
                "array or a PIL image, or a list of those"
            )
        floats = view.detach().as_subclass(Tensor).cpu()
        floats = as_inputs(floats).float() if example.dtype == torch.uint8 else floats.float()
        if self.normalisation is None:
            return floats
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in self.normalisation)
        return floats * std + mean


@dataclass(frozen=True, kw_only=True)
class TransformViews(Views):
    """Views that the user's transform makes, one example at a time on the CPU.

    The transform gets a grey or colour picture as a PIL image, or as a C x H x W float tensor in
    0..1 if it cannot take that. It gets any other example as a float tensor. If it returns one
    view, it is called `count` times for each example. If it returns a list, those are the views:
    the first ones of one shape are `batch.views`, and any others `batch.more_views`.

    The global generators of torch, NumPy and Python are seeded for it, and restored afterwards.

    Attributes:
        caller: Calls the transform.
        shapes: The shape of each view that one call returns.
        crops: The number and size of the views of each shape that a step gets.
    """

    caller: _Caller
    shapes: tuple[tuple[int, ...], ...]
    crops: tuple[Crops, ...]

    @classmethod
    def after_trial(cls, views: Views, spec: DataSpec, examples: Tensor) -> "TransformViews":
        """Tries `views.transform` on these examples, and refuses one that would train wrongly."""
        caller = _working_caller(_transform_of(views), spec, examples[0])
        caller = replace(caller, normalisation=_normalisation_of(caller, examples, spec))
        trial, again = (_try_on(caller, examples) for _ in range(2))
        shapes = tuple(tuple(view.shape) for view in trial[0])
        for of_example in trial:
            _check_shapes(of_example, shapes, spec)
        _check_scale(trial, examples, spec)
        pairs = zip(itertools.chain(*trial), itertools.chain(*again), strict=True)
        if not all(torch.equal(first, second) for first, second in pairs):
            raise UsageError(
                "the views' transform gives other views from the same seed, so the run could not "
                "be repeated or resumed: let it draw from the global generator of torch, NumPy "
                "or Python"
            )
        crops = [
            Crops(len(list(same)), as_size(shape[1:]) if spec.is_picture else shape)
            for shape, same in itertools.groupby(shapes)
        ]
        if len(shapes) == 1:
            crops = [replace(crops[0], count=views.count)]
        elif views.count not in (2, crops[0].count):
            raise UsageError(
                f"--views.count is {views.count}, and the transform returns {crops[0].count} views "
                "of its first size: drop the flag, or let the transform return one view"
            )
        options = {field.name: getattr(views, field.name) for field in fields(Views)}
        return cls(**options, caller=caller, shapes=shapes, crops=tuple(crops))

    @property
    def normalisation(self) -> Normalisation | None:
        return self.caller.normalisation

    def __call__(
        self, pixels: Tensor, rng: np.random.Generator, size: Size | None = None
    ) -> Tensor:
        """Returns the first view of each example. The transform decides its size."""
        return self.of_batch(pixels, [Crops(count=1)], rng)[0][0]

    def one_of_each(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        """Returns one view of each example in the batch."""
        return self(pixels, rng)

    def scale(self, progress: Progress) -> float:
        """Returns 1, the share of their full size that a transform's views have in every round."""
        return 1.0

    def of_batch(
        self, pixels: Tensor, wanted: Sequence[Crops], rng: np.random.Generator
    ) -> list[Tensor]:
        """Returns a tensor of views for each entry of `wanted`, from a batch of N examples.

        An entry asks for `count` views of one size, and its tensor is `count` x N x the shape of a
        view, on the device of `pixels`.
        """
        counts = [len(list(same)) for _, same in itertools.groupby(self.shapes)]
        calls = math.ceil(wanted[0].count / counts[0])
        views_by_example = []
        with seeded(int(rng.integers(2**32)), "transform"):
            for example in pixels.cpu():
                views = [view for _ in range(calls) for view in self.caller(example)]
                _check_same_shapes(views, self.shapes * calls)
                views_by_example.append(views)
        batches = [torch.stack(views) for views in zip(*views_by_example, strict=True)]
        kinds = np.tile(np.repeat(np.arange(len(counts)), counts), calls)
        result = []
        for kind, crops in enumerate(wanted):
            of_kind = [batches[place] for place in np.flatnonzero(kinds == kind)[: crops.count]]
            result.append(to_device(torch.stack(of_kind), pixels.device))
        return result

    def crops_for(self, wanted: Sequence[Crops], method: str) -> list[Crops]:
        """Returns the number and size of the views that a method will get from this transform.

        It raises `UsageError` if the transform cannot give as many views as the method needs.

        Args:
            wanted: The number of views of each size that the method asks for.
            method: The method's name, for the error message.
        """
        first, *others = self.crops
        takes_any_number = wanted[0].count == 2 and len(wanted) == 1
        count = max(first.count, 2) if takes_any_number else wanted[0].count
        has_enough = len(self.shapes) == 1 or count <= first.count
        if not has_enough or [c.count for c in others] != [c.count for c in wanted[1:]]:
            needed, made = (
                " + ".join(str(c.count) for c in crops) for crops in (wanted, self.crops)
            )
            raise UsageError(
                f"--method {method} takes {needed} views, and the transform gives {made}, counted "
                "by their size: return a list of as many, or change the method's options, such as "
                "DINO's --method.local_crops"
            )
        return [replace(first, count=count), *others]


def _transform_of(views: Views) -> Transform:
    """Returns the callable itself, or the one that the function at an import path makes."""
    transform = views.transform
    if isinstance(transform, str):
        make = import_named("views.transform", transform, "module.function")
        try:
            transform = make()
        except Exception as error:
            raise UsageError(
                f"--views.transform {views.transform} raised {_summary(error)}: give a function "
                "that takes no arguments and returns the transform"
            ) from error
    if not callable(transform):
        raise UsageError(
            f"the views' transform is a {type(transform).__name__}: give a callable from one "
            "example to one view or to a list of views"
        )
    return transform


def _trial_examples(data: DataFacts) -> Tensor:
    """Returns the batch on which a transform is tried before training.

    For pictures, it is noise images that alternate between dark and bright. For other arrays, it is
    the first training examples, or one random array where the data is not at hand.
    """
    spec, rng = data.spec(), stream(0, "trial examples")
    if spec.is_picture:
        levels = [_DARK, _BRIGHT] * (_TRIAL_EXAMPLES // 2)
        noise = [rng.integers(low, high, spec.shape, np.uint8) for low, high in levels]
        return torch.from_numpy(np.stack(noise))
    if isinstance(data, ImageData):
        return data.train.pixels[:_TRIAL_EXAMPLES]
    # A deployment's server holds no examples. Its sites try the transform on theirs.
    return torch.from_numpy(rng.standard_normal((1, *spec.shape), np.float32))


def _try_on(caller: _Caller, examples: Tensor) -> list[list[Tensor]]:
    """Returns the views of each example under a fixed seed."""
    with seeded(0, "transform trial"):
        return [caller(example) for example in examples]


def _working_caller(transform: Transform, spec: DataSpec, example: Tensor) -> _Caller:
    """Returns a caller that gives a PIL image if the transform takes one, and else a tensor."""
    failures = []
    for takes_pil in [True, False] if spec.is_picture and spec.channels in (1, 3) else [False]:
        try:
            # Many calls, since a step that takes only tensors may be applied by chance.
            _try_on(caller := _Caller(transform, takes_pil), example.expand(32, *example.shape))
            return caller
        except UsageError:
            raise
        except Exception as error:
            given = "a PIL image" if takes_pil else f"a float tensor of {shape_text(spec.shape)}"
            failures.append(f"{given} ({_summary(error)})")
            cause = error
    raise UsageError(
        f"the views' transform fails on {' and on '.join(failures)}: give one that takes a single "
        "example"
    ) from cause


def _normalisation_of(caller: _Caller, examples: Tensor, spec: DataSpec) -> Normalisation | None:
    """Returns the mean and std of the torchvision `Normalize` that the transform calls.

    The call may be nested at any depth. The result is None if there is no such call, or if the
    examples are not C x H x W.
    """
    with _normalisers_called() as normalisers:
        _try_on(caller, examples)
    if len(spec.shape) != 3:  # the scale of such arrays is checked as it is
        return None
    used = {
        Normalisation(*(_per_channel(values, spec.channels) for values in (each.mean, each.std)))
        for each in normalisers
    }
    if len(used) > 1:
        raise UsageError("the views' transform normalises in several ways: keep one Normalize")
    return used.pop() if used else None


@contextmanager
def _normalisers_called() -> Iterator[list[Any]]:
    """Gives a list that collects each torchvision `Normalize` which runs within the block."""
    called = []

    def note(module: nn.Module, inputs: object) -> None:
        if isinstance(module, _NORMALISERS):
            called.append(module)

    with register_module_forward_pre_hook(note):
        yield called


def _per_channel(values: Any, channels: int) -> tuple[float, ...]:
    numbers = tuple(np.asarray(values, float).ravel().tolist())
    return numbers * channels if len(numbers) == 1 else numbers


def _check_shapes(views: list[Tensor], shapes: Sequence[tuple[int, ...]], spec: DataSpec) -> None:
    """Refuses views that the encoder could not take as it takes a plain example."""
    if not 1 <= len(views) <= MOST_VIEWS:
        raise UsageError(
            f"the views' transform returned {len(views)} views: return 1 to {MOST_VIEWS}"
        )
    _check_same_shapes(views, shapes)
    for shape in shapes:
        has_other_channels = len(spec.shape) > 1 and shape[:1] != spec.shape[:1]
        if len(shape) != len(spec.shape) or has_other_channels:
            raise UsageError(
                f"the views' transform turns {shape_text(spec.shape)} into {shape_text(shape)}, "
                "but the probe and predict give the encoder plain examples: keep the channels, "
                "and move any fixed step into the encoder or the data set"
            )


def _check_same_shapes(views: list[Tensor], shapes: Sequence[tuple[int, ...]]) -> None:
    actual = [tuple(view.shape) for view in views]
    if actual != list(shapes):
        now, before = (", ".join(map(shape_text, each)) for each in (actual, shapes))
        raise UsageError(
            f"the views' transform returned {now}, and before that {before}: resize or pad its "
            "views, so that they have the same shapes each time"
        )


def _check_scale(trial: list[list[Tensor]], examples: Tensor, spec: DataSpec) -> None:
    """Raises `UsageError` if the views are not finite, or not on the scale of the examples.

    `trial` holds the views that it made of each of `examples`, which `_trial_examples` chose.
    """
    if not all(view.isfinite().all() for views in trial for view in views):
        raise UsageError("the views' transform returned values that are not finite: correct it")
    if spec.is_picture:
        dark, bright = (
            np.array([float(view.mean()) for views in trial[start::2] for view in views])
            for start in (0, 1)
        )
        is_within = np.median(dark) >= -_MARGIN and np.median(bright) <= 1 + _MARGIN
        if is_within and bright.max() >= _MARGIN:
            return
        change = (
            f"pictures of mean 0.1 and 0.9 into views of mean {np.median(dark):.3g} and "
            f"{np.median(bright):.3g}"
        )
        remedy = "normalise with torchvision's Normalize, or not at all"
    else:
        plain = _root_mean_square(examples)
        viewed = _root_mean_square(torch.cat([v.flatten() for views in trial for v in views]))
        is_made_up = len(examples) == 1
        if is_made_up or plain / _MOST_RESCALING <= viewed <= plain * _MOST_RESCALING:
            return
        change = f"values of size {plain:.3g} into values of size {viewed:.3g}"
        remedy = "move the scaling into the encoder or the data set"
    raise UsageError(
        f"the views' transform turns {change}, but the probe and predict give the encoder plain "
        f"examples: {remedy}"
    )


def _root_mean_square(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
