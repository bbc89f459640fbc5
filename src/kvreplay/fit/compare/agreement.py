"""Predicted figures beside observed ones, over all requests and over bands of them."""

import numpy as np

from kvreplay.arrays import Bools, Floats, Ints
from kvreplay.fit.compare.service import COMPARED_METRICS, Service
from kvreplay.fit.compare.summary import Agreement, Agreements, Band, Bands

_PERCENTILES = (50, 90, 99)
_HIT_EDGES = (0.0, 0.5, 0.9)  # each closes a band


def relative_errors(observed: Floats, predicted: Floats) -> Floats:
    """A hit that is predicted where none was observed is an error of 1."""
    return np.divide(predicted - observed, observed, out=np.sign(predicted), where=observed > 0)


def agreements(observed: Service, predicted: Service, which: Bools) -> Agreements:
    pairs = {name: (observed.of(name), predicted.of(name)) for name in COMPARED_METRICS}
    return Agreements(**{name: _agreement(*pair, which) for name, pair in pairs.items()})


def _agreement(observed: Floats, predicted: Floats, which: Bools) -> Agreement | None:
    known = which & ~np.isnan(observed + predicted)
    if not known.any():
        return None
    figures = {}
    for side, values in (("observed", observed[known]), ("predicted", predicted[known])):
        figures[f"{side}_mean"] = float(values.mean())
        figures |= {f"{side}_p{p}": float(np.percentile(values, p)) for p in _PERCENTILES}
    errors = relative_errors(observed[known], predicted[known])
    median, p90 = np.percentile(np.abs(errors), [50, 90]).tolist()
    return Agreement(
        requests=int(known.sum()),
        median_error=median,
        p90_error=p90,
        bias=float(np.median(errors)),
        **figures,
    )


def equal_bands(values: Floats | Ints, which: Bools, count: int) -> Ints:
    """Each request's band, of up to `count` that hold about as many of `which` each."""
    edges = np.quantile(values[which], np.arange(1, count) / count, method="lower")
    # Under a closed loop most requests have the greatest load, which then needs a band of its own.
    return np.searchsorted(np.minimum(edges, np.nextafter(values[which].max(), 0)), values)


def best_known_hits(observed: Service, predicted: Service) -> Floats:
    is_observed = ~np.isnan(observed.cached_tokens)
    return np.where(is_observed, observed.cached_tokens, np.nan_to_num(predicted.cached_tokens))


def best_known_load(observed: Service, predicted: Service) -> Ints:
    is_observed = not np.isnan(observed.sent_ms + observed.e2e_ms).all()
    return (observed if is_observed else predicted).in_flight()


def bands(observed: Service, predicted: Service, prompt: Ints, which: Bools) -> Bands:
    def split(values: Floats | Ints, band: Ints) -> list[Band]:
        members = (which & (band == number) for number in np.unique(band[which]))
        return [
            Band(
                least=float(values[each].min()),
                most=float(values[each].max()),
                requests=int(each.sum()),
                metrics=agreements(observed, predicted, each),
            )
            for each in members
        ]

    hit_share = best_known_hits(observed, predicted) / prompt
    load = best_known_load(observed, predicted)
    return Bands(
        prompt_tokens=split(prompt, equal_bands(prompt, which, 4)),
        hit_share=split(hit_share, np.searchsorted(_HIT_EDGES, hit_share)),
        in_flight=split(load, equal_bands(load, which, 4)),
    )
