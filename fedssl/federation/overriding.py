"""Whether an object still does a thing in its base class's way, which a shortcut may rely on."""


def overrides(instance: object, base: type, *hooks: str) -> bool:
    return any(
        getattr(getattr(instance, hook), "__func__", None) is not getattr(base, hook)
        for hook in hooks
    )
