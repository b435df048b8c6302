"""Starts the kernel named cuwake, and runs each line on stdin as a cell. It answers with what the cell has printed."""

import sys

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(kernel_name="cuwake", stdin=None)
try:
    for cell in sys.stdin:
        messages = []
        client.execute_interactive(cell, timeout=120, output_hook=messages.append)
        print(
            "".join(it["content"].get("text", it["content"].get("evalue", "")) for it in messages).strip(),
            flush=True,
        )
finally:
    manager.shutdown_kernel()
