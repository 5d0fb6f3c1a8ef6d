"""The seeded load: which request is sent when, and how long each program spends on it."""

import random
from typing import NamedTuple

RATE = 12  # requests a second
INCIDENT = (0.5, 0.65)  # its start and end, as shares of the recording
CHECKOUT = "/api/checkout?user={}"
# The method, the URL, its share of the requests, and its median latency in milliseconds.
ROUTES = (
    ("GET", "/api/products/{}", 0.24, 22),
    ("GET", "/api/products?page={}", 0.17, 35),
    ("GET", "/api/search?q={}", 0.15, 48),
    ("POST", CHECKOUT, 0.14, 60),
    ("GET", "/api/cart?user={}", 0.13, 20),
    ("POST", "/api/cart/items?user={}", 0.07, 28),
    ("GET", "/api/orders/{}", 0.05, 25),
    ("GET", "/api/reviews?product={}", 0.03, 30),
    ("POST", "/api/login?user={}", 0.02, 55),
)
AGENTS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0.0.0 Safari/537.36",
    "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    "shop-android/4.12.0 okhttp/4.12.0",
)


class Request(NamedTuple):
    at_seconds: float
    method: str
    url: str
    headers: dict[str, str]
    trace: str
    database_seconds: float


def plan(seconds: float, seed: int) -> list[Request]:
    """In the incident, 88% of checkouts time out, and 5% of the other requests wait for the database."""
    rng, requests, at = random.Random(seed), [], 0.0
    while (at := at + rng.expovariate(RATE)) < seconds:
        method, url, _, median_ms = rng.choices(ROUTES, [route[2] for route in ROUTES])[0]
        usual_ms = median_ms * rng.lognormvariate(0, 0.5)
        database_ms, hang_ms = usual_ms * 0.4, 0
        if INCIDENT[0] <= at / seconds < INCIDENT[1]:
            if url == CHECKOUT and rng.random() < 0.88:
                hang_ms = rng.randrange(2000, 2900)
            elif url != CHECKOUT and rng.random() < 0.05:
                database_ms = (median_ms + 15) * rng.uniform(21, 28)  # the hops add about 15 ms to the median
        missing = url.endswith("/{}") and rng.random() < 0.02
        number, trace = rng.randint(1, 900) + 1000 * missing, rng.randbytes(16).hex()
        headers = {
            "traceparent": f"00-{trace}-{rng.randbytes(8).hex()}-01",
            "user-agent": rng.choices(AGENTS, (6, 1, 3))[0],
            "x-forwarded-for": f"203.0.113.{rng.randint(1, 254)}",
            "x-work-ms": str(round(usual_ms * 0.6)),
            "x-hang-ms": str(hang_ms),
        }
        requests.append(Request(at, method, url.format(number), headers, trace, database_ms / 1000))
    return requests
