import time
from concurrent.futures import ThreadPoolExecutor


def wait_until(condition, timeout=60.0, what=None):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.005)
    return value


def in_threads(count, function, timeout=90.0):
    """Run `function(0)` to `function(count - 1)` at once, and return their results."""
    pool = ThreadPoolExecutor(count)
    try:
        futures = [pool.submit(function, index) for index in range(count)]
        wait_until(
            lambda: (
                all(f.done() for f in futures) or any(f.done() and f.exception() for f in futures)
            ),
            timeout,
            "the threads",
        )
        for future in futures:
            if future.done():
                future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False)
