"""The rules by which other projects judge two runs. Each takes both sides' records and says whether it objects."""

import math


def _steps(left, right, name):
    """Each position's logprob and top tokens on both sides. Generated ones count up to and with the first flip."""
    for a, b in zip(left[name], right[name], strict=True):
        for at in range(min(len(a.get("top", ())), len(b.get("top", ())))):
            same = name != "greedy" or a["ids"][at] == b["ids"][at]
            yield same, (a["logprobs"][at], a["top"][at]), (b["logprobs"][at], b["top"][at])
            if not same:
                break


def _gaps(left, right, name):
    pairs = ((a, b) for same, (a, _), (b, _) in _steps(left, right, name) if same)
    return [math.inf if None in (a, b) else abs(a - b) for a, b in pairs]


def _outside_top(left, right, name):
    tops = ((a, b) for _, (_, a), (_, b) in _steps(left, right, name))
    return any(not (a and b and a[0][0] in dict(b) and b[0][0] in dict(a)) for a, b in tops)


def _tops_apart(left, right, name):
    tops = ((a, b) for _, (_, a), (_, b) in _steps(left, right, name))
    return any(len(a) != len(b) or any(abs(x[1] - y[1]) > 0.1 for x, y in zip(a, b, strict=True)) for a, b in tops)


def _mean_over(limit, term, gaps):
    return bool(gaps) and sum(map(term, gaps)) / len(gaps) > limit


def _half_square(left, right, name):
    return _mean_over(0.005, lambda gap: gap**2 / 2, _gaps(left, right, name))


def _exponential(left, right, name):
    return _mean_over(1.05, math.exp, _gaps(left, right, name))


#: Each rule with its own setup: the dtypes that both sides share there, and the records that it reads.
RULES = {
    "top token in the other's top 5 (vLLM)": (_outside_top, ("float16", "bfloat16"), ["greedy"]),
    "top 5 logprobs within 0.1 (SGLang)": (_tops_apart, ("float16",), ["adapter_scores", "greedy"]),
    "mean Δ²/2 ≤ 0.005 (SGLang, Qwen3)": (_half_square, ("bfloat16",), ["adapter_scores"]),
    "mean exp(Δ) ≤ 1.05 (NeMo-RL)": (_exponential, ("bfloat16",), ["greedy"]),
}
