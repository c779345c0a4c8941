"""Made-up card payments. Users come back, fraud is rare, some values are missing, and labels are corrected."""

import csv
from pathlib import Path

import numpy as np

# By region, its share of the users and what it adds to the log odds of fraud.
REGIONS = {"north": (0.45, -0.6), "south": (0.3, 0.0), "east": (0.18, 0.5), "west": (0.07, 1.2)}
# By merchant, what it adds.
MERCHANTS = {"groceries": -1.0, "fuel": -0.3, "dining": -0.5, "travel": 0.5, "electronics": 1.5}
FIRST_DAY = 1_767_225_600  # 1 January 2026, in seconds since 1970.
# The share of payments whose label is only a guess on their first day.
GUESSED = 0.2


def generate(day: int, count: int, settled: bool = True) -> dict[str, list[object]]:
    """One day's payments by column, with None for a missing value. Each day brings a tenth more users."""
    users = int(count / 4 * (1 + day / 10))
    shares, region_risk = np.array(list(REGIONS.values())).T
    # These draws are the same on every day, so a user keeps their region and their usual amount.
    home = np.random.default_rng(1).choice(len(REGIONS), users, p=shares)
    usual = np.random.default_rng(2).normal(3.3, 0.5, users)

    rng = np.random.default_rng([3, day])
    user = rng.integers(users, size=count)
    second = np.sort(rng.integers(86_400, size=count))
    merchant = rng.integers(len(MERCHANTS), size=count)
    unusual, far = rng.normal(size=(2, count))
    online = rng.random(count) < 0.2
    log_odds = (
        -8
        + region_risk[home[user]]
        + np.array(list(MERCHANTS.values()))[merchant]
        + 2.2 * unusual
        + np.where(online, 2, 1.5 * far)
        + 1.5 * (second < 5 * 3600)
    )
    fraud, guess = rng.logistic(size=(2, count)) < log_odds
    is_guessed = (rng.random(count) < GUESSED) & (not settled)
    return {
        "payment": [f"payment-{day}-{number}" for number in range(count)],
        "user": [f"user-{number}" for number in user],
        "region": np.array(list(REGIONS))[home[user]].tolist(),
        "time": (FIRST_DAY + 86_400 * (day - 1) + second).tolist(),
        "merchant": _missing(np.array(list(MERCHANTS))[merchant], rng.random(count) < 0.05),
        "amount": np.exp(usual[user] + 1.2 * unusual).round(2).tolist(),
        "km_from_home": _missing(np.exp(2 + far).round(1), online),
        "fraud": np.where(is_guessed, guess, fraud).astype(int).tolist(),
    }


def _missing(values: np.ndarray, where: np.ndarray) -> list[object]:
    return [None if missing else value for value, missing in zip(values.tolist(), where, strict=True)]


def write_day(folder: Path, day: int, count: int) -> None:
    """A day's file has its own payments, and those of the day before once more, with their settled labels."""
    days = [generate(day, count, settled=False), *([generate(day - 1, count)] if day > 1 else [])]
    (folder / f"day-{day}").mkdir(parents=True)
    with (folder / f"day-{day}/payments.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(days[0])
        for columns in days:
            writer.writerows(zip(*columns.values(), strict=True))
