"""Which views a method gets: its own `crops`, changed by what the run's views ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fedssl.data import Crops, Views
from fedssl.data.transforms import TransformViews
from fedssl.errors import UsageError
from fedssl.models import Encoder
from fedssl.models.own_encoder import OwnEncoder
from fedssl.options.sizes import Size, as_size, longer_side, scaled, shape_text, size_text

if TYPE_CHECKING:
    from fedssl.methods.base import Method

# A view may be at most this many times as large as the image that it is cut from.
_MOST_ENLARGEMENT = 2


@dataclass(frozen=True)
class ViewPlan:
    """How the run's views differ from those that the method lists in `crops`.

    Attributes:
        count: The number of main views of each image.
        scale: The side of the views, as a share of the side that the method lists.
        of_transform: The views that a user's transform makes, which replace the method's.
    """

    count: int = 2
    scale: float = 1.0
    of_transform: Sequence[Crops] = ()

    def crops(self, method: "Method", scale: float) -> Sequence[Crops]:
        """Returns the views to make, with each side multiplied by about this further scale."""
        if self.of_transform:
            return self.of_transform
        crops, scale = list(method.crops), scale * self.scale
        if self.count > 2:
            crops[0] = replace(crops[0], count=self.count)
        if scale == 1:
            return crops
        sizes = [scaled(each.size or method.spec.image_size, scale) for each in crops]
        return [
            replace(each, size=_nearest_size(method, size))
            for each, size in zip(crops, sizes, strict=True)
        ]


def plan_views(method: "Method", views: Views) -> ViewPlan:
    """Returns the plan for a built method, or refuses views that it cannot use."""
    if isinstance(views, TransformViews):
        return _plan_transform(method, views)
    image_side = longer_side(method.spec.image_size)
    view_side = views.size or image_side
    if views.count > 2:
        method.check_many_views()
    if not method.takes_any_size and (views.first_scale != 1 or view_side != image_side):
        flag = "first_scale" if views.first_scale != 1 else "size"
        raise UsageError(
            f"--method {type(method).__name__} needs views of one size: drop --views.{flag}"
        )
    if view_side > _MOST_ENLARGEMENT * image_side:
        raise UsageError(
            f"--views.size {views.size} would only enlarge images of {image_side} pixels: lower "
            "it, or raise --data.image_size"
        )
    scale = view_side / image_side
    nearest = longer_side(_nearest_size(method, scaled(method.spec.image_size, scale)))
    if views.size and nearest != views.size:
        raise UsageError(
            f"--encoder {method.architecture} cannot take --views.size {views.size}: use {nearest}"
        )
    return ViewPlan(views.count, scale)


def check_own_encoder(method: "Method", views: Views) -> None:
    """Refuses views of a size that a user's module fails on, or gives other features for."""
    encoder = method.encoder
    if not isinstance(encoder, OwnEncoder):
        return
    planned = [*method.crops_at(1), *method.crops_at(views.first_scale)]
    remedy = "the size of the views, by --views.*, the transform or --method.local_crops"
    for shape in {method.spec.view_shape(crops.size) for crops in planned} - {encoder.input_shape}:
        if (features := encoder.count_features(shape, remedy)) != encoder.feature_dim:
            raise UsageError(
                f"--encoder {encoder.architecture} gives {features} features for views of "
                f"{shape_text(shape)}, and {encoder.feature_dim} for whole inputs: end the module "
                f"with adaptive pooling, or change {remedy}"
            )


def _plan_transform(method: "Method", views: TransformViews) -> ViewPlan:
    """Returns the plan for a user's own transform, or refuses views that the method cannot use."""
    crops = views.crops_for(method.crops, type(method).__name__)
    if crops[0].count > max(method.crops[0].count, 2):
        method.check_many_views()
    has_height_and_width = len(method.spec.shape) == 3
    if has_height_and_width:
        for each in crops:
            _check_transform_size(method, as_size(method.spec.view_shape(each.size)[1:]))
    return ViewPlan(of_transform=crops)


def _check_transform_size(method: "Method", size: Size) -> None:
    image_size = method.spec.image_size
    fact = f"the transform makes views of {size_text(size)} pixels"
    if longer_side(size) > _MOST_ENLARGEMENT * longer_side(image_size):
        raise UsageError(
            f"{fact}, but the images that it gets, and that the encoder is measured on, "
            f"have {size_text(image_size)}: lower its size, or raise --data.image_size"
        )
    usable = _nearest_size(method, size) if method.takes_any_size else image_size
    if usable != size:
        raise UsageError(
            f"{fact}, which {type(method).__name__} with --encoder {method.architecture} cannot "
            f"take: give it the size {size_text(usable)}"
        )


def _nearest_size(method: "Method", size: Size) -> Size:
    """Returns the nearest size that the encoder takes. A module that `build` made takes any."""
    return method.encoder.size_near(size) if isinstance(method.encoder, Encoder) else size
