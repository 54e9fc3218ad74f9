"""Fit a conditional logit model to a DataFrame in which each traveller has their own few ways to go."""

import numpy as np
import pandas as pd

import softmaxx as smx

rng = np.random.default_rng(0)
truth = pd.Series({"minutes": -0.05, "price": -0.3})
travellers = np.repeat([f"traveller {i}" for i in range(20_000)], rng.integers(2, 7, 20_000))
trips = pd.DataFrame(
    {
        "traveller": travellers,
        "minutes": rng.uniform(10, 90, len(travellers)),
        "price": rng.uniform(0, 12, len(travellers)),
    }
).sample(frac=1, random_state=0)
features, groups = trips[truth.index], trips["traveller"].astype("category")
felt = features @ truth + rng.gumbel(size=len(trips))
chosen = felt == felt.groupby(groups, observed=True).transform("max")

estimate = truth * 0
for step in range(7):  # Newton's method
    log_p = smx.segment_log_softmax(features @ estimate, groups)
    p = np.exp(log_p)
    centred = features - features.mul(p, axis=0).groupby(groups, observed=True).transform("sum")
    information = centred.mul(p, axis=0).T @ centred
    estimate += np.linalg.solve(information, centred[chosen].sum())
    print(f"step {step}: log-likelihood {log_p[chosen].sum():.1f}")

print(pd.DataFrame({"truth": truth, "estimate": estimate, "error": np.sqrt(np.diag(np.linalg.inv(information)))}))
print(smx.segment_logsumexp(features @ estimate, groups).rename("expected best utility").head(3))
