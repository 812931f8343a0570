"""The paper's own figures: Fang, Ma and Wang, "Thinkless: LLM Learns When to Think", arXiv 2505.13379."""

import re
from collections import Counter
from collections.abc import Iterable

# Title and number of problems, in the order of the tables' columns.
BENCHMARKS = {"AIME 2024": 30, "Minerva Algebra": 1187, "MATH-500": 500, "GSM8K": 1319}

# Pass@1, mean tokens and, where the paper gives one, the think share.
PaperTable = dict[str, list[tuple[float, ...]]]
TABLE_1: PaperTable = {
    "DeepSeek-R1-1.5B": [(0.2800, 18063), (0.9577, 3029), (0.8608, 5675), (0.8347, 1919)],
    "Qwen2.5-1.5B-Instruct": [(0.0200, 1300), (0.7771, 933), (0.5168, 855), (0.7022, 466)],
    "Qwen2.5-Math-1.5B-Instruct": [(0.1133, 1128), (0.9184, 586), (0.7604, 721), (0.8572, 447)],
    "Merging 0.5": [(0.1333, 8636), (0.9292, 834), (0.7740, 1524), (0.8332, 601)],
    "Merging 0.6": [(0.1733, 10615), (0.9321, 1091), (0.7900, 3000), (0.8381, 747)],
    "Merging 0.7": [(0.1667, 15854), (0.9398, 1834), (0.8108, 4347), (0.8458, 1201)],
    "CoT-Valve 8": [(0.2000, 10692), (0.8079, 1903), (0.7060, 3723), (0.7726, 773)],
    "CoT-Valve 6": [(0.1933, 17245), (0.9468, 2656), (0.8024, 5167), (0.7970, 1009)],
    "CoT-Valve 4": [(0.2267, 17722), (0.9439, 2965), (0.8036, 5820), (0.8108, 1396)],
    "Router, random": [(0.1467, 8093, 0.56), (0.9211, 1736, 0.49), (0.7608, 3096, 0.48), (0.8205, 1086, 0.51)],
    "Router, Qwen 7B": [(0.1667, 9296, 0.47), (0.9250, 795, 0.06), (0.7948, 2748, 0.25), (0.8587, 563, 0.02)],
    "Thinkless": [(0.2733, 7099, 1.00), (0.9459, 1144, 0.26), (0.8184, 2555, 0.52), (0.8418, 624, 0.13)],
}
TABLE_2: PaperTable = {
    "OpenR1-97K, think": [(0.2933, 18880), (0.9456, 3239), (0.8336, 6780), (0.8382, 3423)],
    "OpenR1-97K, short": [(0.0733, 3023), (0.9001, 642), (0.7212, 1004), (0.7985, 433)],
    "OpenThoughts-114K, think": [(0.2600, 17964), (0.9506, 3122), (0.8280, 6430), (0.8039, 2427)],
    "OpenThoughts-114K, short": [(0.0800, 3807), (0.8947, 702), (0.7136, 1004), (0.7886, 449)],
    "OpenThoughts-1M, think": [(0.3067, 18685), (0.9530, 3064), (0.8360, 6209), (0.8253, 2363)],
    "OpenThoughts-1M, short": [(0.0800, 3977), (0.9051, 690), (0.7276, 989), (0.8202, 441)],
}


def benchmark_titles(names: Iterable[str]) -> dict[str, str]:
    """The paper's title for each of its benchmarks, such as the file `gsm8k_test`. Other names are kept."""
    known = {_letters(title): title for title in BENCHMARKS} | {"aime24": "AIME 2024"}
    titles = {name: known.get(_letters(name.rpartition("/")[2]).removesuffix("test"), name) for name in names}
    uses = Counter(titles.values())
    return {name: title if uses[title] == 1 else name for name, title in titles.items()}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
