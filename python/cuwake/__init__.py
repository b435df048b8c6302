"""Takes a running CUDA program off the GPU and brings it back, fast.

Each function runs the `cuwake` command that came with this package, and returns its report.
"""

from cuwake._command import Error, Failed, Refused, UsageError
from cuwake._operations import Target, checkpoint, myself, off_gpu, restore, status, swap
from cuwake._reports import ProcessStatus, Report, SwapReport

__all__ = [
    "Error",
    "Failed",
    "ProcessStatus",
    "Refused",
    "Report",
    "SwapReport",
    "Target",
    "UsageError",
    "checkpoint",
    "myself",
    "off_gpu",
    "restore",
    "status",
    "swap",
]
