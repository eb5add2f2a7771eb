import pytest

from partitioner.machine.facts import Processor
from partitioner.machine.tcc import TCC_MODELS, find_family, find_tcc_model

# The form of each family's brand string, its classes, and its models by mask width.
FAMILIES = [
    ("Intel Atom(R) {} Processor @ 1.90GHz", 4, {16: "x6427FE x6425RE x6414RE x6212RE x6416RE x6214RE", 8: "x6200FE"}),
    ("Intel(R) Atom(TM) {}", 16, {12: "x7211E x7425E x7213E x7211RE x7213RE x7433RE x7835RE x7203C x7405C"}),
    ("11th Gen Intel(R) Core(TM) {} @ 2.80GHz", 4, {12: "i7-1185GRE i3-1115GRE", 8: "i5-1145GRE"}),
    (
        "Intel(R) Xeon(R) {} CPU @ 2.60GHz",
        4,
        {12: "W-11865MRE W-11865MLE", 8: "W-11555MRE W-11555MLE W-11155MRE W-11155MLE"},
    ),
    ("12th Gen Intel(R) Core(TM) {}", 16, {12: "i9-12900E i5-12500E i3-12100E", 10: "i7-12700E"}),
    (
        "13th Gen Intel(R) Core(TM) {}",
        16,
        {
            12: "i7-1365UE i7-1365URE i5-1345UE i5-1345URE i5-1335UE i7-1370PE i7-1370PRE i7-13800HE i7-13800HRE "
            "i5-13600HE i5-13600HRE i9-13900E i9-13900TE i7-13700E i7-13700TE i5-13500E i5-13500TE i3-13100E "
            "i3-13100TE",
            10: "i3-1315UE i3-1315URE i5-13400E",
            8: "i5-1350PE i5-1350PRE i5-1340PE i3-1320PE i3-1320PRE i3-13300HE i3-13300HRE",
        },
    ),
    (
        "Intel(R) Core(TM) {}",
        16,
        {
            12: "i9-14900 i9-14900T i5-14500 i5-14500T i3-14100 i3-14100T",
            11: "i7-14700 i7-14700T",
            10: "i5-14400 i5-14400T",
        },
    ),
]


def test_every_published_model_resolves_from_its_brand_string():
    rows = [
        (form.format(name), name, classes, bits)
        for form, classes, widths in FAMILIES
        for bits, names in widths.items()
        for name in names.split()
    ]
    assert len(rows) == len(TCC_MODELS)
    for brand, *expected in rows:
        part = find_tcc_model(Processor(brand=brand))
        assert [part.name, part.classes, part.mask_bits] == expected


@pytest.mark.parametrize("name", ["i7-1370P", "i9-14900K", "i7-1366URE", "i9-13900", "i7-1185G7 @ 3.00GHz", "x7809C"])
def test_similar_model_name_does_not_match(name):
    assert find_tcc_model(Processor(brand=f"Intel(R) Core(TM) {name}")) is None


def test_brand_string_matches_with_space_instead_of_dash():
    assert find_tcc_model(Processor(brand="Intel(R) Core(TM) i7 14700T")).mask_bits == 11


@pytest.mark.parametrize(
    ("brand", "model", "family"),
    [
        ("Intel(R) Xeon(R) D-2752TER CPU @ 1.80GHz", 108, "Xeon D"),
        ("13th Gen Intel(R) Core(TM) i7-1370P", 186, "Core 12th and later"),
        ("Intel(R) Xeon(R) W-11865MRE CPU @ 2.60GHz", 141, "Xeon W-11000E"),
        ("Intel(R) Xeon(R) Gold 6426Y", 143, None),
    ],
)
def test_family_includes_models_without_tcc(brand, model, family):
    assert find_family(Processor("GenuineIntel", brand, 6, model)) == family
