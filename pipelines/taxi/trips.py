"""Made-up trips with the columns of the Chicago taxi data. Big tips are rare, and some values are missing."""

from pathlib import Path

import numpy as np
import pandas as pd

# By payment type, its share of the trips and what it adds to the log odds of a big tip. Cash tips are not recorded.
PAYMENTS = {
    "Cash": (0.64, -6.0),
    "Credit Card": (0.34, 0.0),
    "No Charge": (0.015, -2.0),
    "Unknown": (0.005, -1.0),
}
AREAS = 77


def generate(count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2014-01-01") + pd.to_timedelta(rng.integers(2 * 365 * 96, size=count) * 15, "min")
    miles = rng.lognormal(0.5, 0.9, count).round(1)
    fare = (3.25 + 2.2 * miles + rng.exponential(1, count)).round(2)
    shares, generosity = np.array(list(PAYMENTS.values())).T
    payment = rng.choice(len(PAYMENTS), count, p=shares)
    is_big = rng.logistic(size=count) < 2 + generosity[payment] - 2 * np.log(fare) + 0.8 * (start.hour < 5)
    usual = np.where(generosity[payment] == 0, rng.uniform(0.1, 0.25, count), 0)

    def missing(values: np.ndarray, share: float) -> pd.Series:
        return pd.Series(values).convert_dtypes().mask(rng.random(count) < share)

    columns = {
        "fare": fare,
        "tips": (fare * np.where(is_big, rng.uniform(0.32, 0.6, count), usual)).round(2),
        "trip_start_month": start.month,
        "trip_start_hour": start.hour,
        "trip_start_day": start.dayofweek + 1,
        "trip_start_timestamp": (start - pd.Timestamp(0)) // pd.Timedelta("1s"),
        "trip_miles": miles,
        "trip_seconds": missing(60 * rng.poisson(3 + 3 * miles), 0.002),
        "payment_type": np.array(list(PAYMENTS))[payment],
        "company": missing(np.char.add("Company ", rng.geometric(0.2, count).astype(str)), 0.3),
    }
    for end in ("pickup", "dropoff"):
        area = rng.integers(1, AREAS + 1, count)
        columns[f"{end}_community_area"] = missing(area, 0.03)
        columns[f"{end}_census_tract"] = missing(17_031_000_000 + 10_000 * area, 0.3)
        columns[f"{end}_latitude"] = missing((41.7 + 0.035 * (area // 9)).round(4), 0.03)
        columns[f"{end}_longitude"] = missing((-87.8 + 0.025 * (area % 9)).round(4), 0.03)
    return pd.DataFrame(columns)


def write(folder: Path, count: int) -> Path:
    folder.mkdir(parents=True)
    generate(count).to_csv(folder / "trips.csv", index=False)
    return folder
