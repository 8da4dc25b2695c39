"""A cache for tests that must not see, or leave, verdicts on transports and measured tiles."""

from inspan.core.cache import cache_folder
from inspan.kernels.cpu.build_cache import _FOLDER


def empty_but_for_c_kernels(folder):
    """Makes `folder` a value for XDG_CACHE_HOME that spares a build of the C library."""
    shared, link = cache_folder() / _FOLDER, folder / "inspan" / _FOLDER
    shared.mkdir(parents=True, exist_ok=True)
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(shared)
    return str(folder)
