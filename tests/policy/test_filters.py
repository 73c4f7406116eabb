import json
import re
import subprocess
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferryq.errors import ConfigError
from ferryq.policy.filters import Router, check

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def matches(filter, properties=None, kind=None, id=None):
    return Router([(filter, "hit")]).match(properties, kind, id) == ["hit"]


def verdict(sql, properties):
    """True, False, or None for unknown."""
    if matches(sql, properties):
        return True
    return False if matches(f"NOT ({sql})", properties) else None


def test_the_manuals_examples():
    manual = (Path(__file__).parents[2] / "docs" / "filters.md").read_text()
    examples = re.findall(r"^\| `(.+)` \| `(\{.*\})` \| (yes|no) \|$", manual, re.MULTILINE)
    assert len(examples) > 10
    for sql, properties, answer in examples:
        assert matches(sql, json.loads(properties)) == (answer == "yes"), sql


PROPERTIES = {
    "n": 7, "x": 2.5, "s": "it's", "yes": True, "nil": None, "list": [1], "p": 1, "notes": "n",
    "Odd ]Name": 1, "sys.Label": "mine", "größe": 3, "huge": 10**400, "lines": "a\nb",
    "like": "it%",
}  # fmt: skip

TRUE = [
    "1=1", "n = 7.0", "7 = N", "n != 8", "n <> 8", "n >= 7 and n <= 7", "s > 'a'", "s = 'it''s'",
    "yes = true", "yes <> FALSE", "nil IS NULL", "gone IS NULL", "list IS NOT NULL", "exists(nil)",
    "n IN (1, 7, 'a', NULL)", "n NOT IN (1, -2)", "n + 1 IN (x, 8)", "1 + 2 * 3 = n",
    "(1 + 2) * 3 = 9", "10 - 2 - 1 = n", "-n / 2 = -3", "n / -2 = -3", "-n % 2 = -1", "n % -2 = 1",
    "n / 2.0 = 3.5", "-x % 2 = -.5", "- -n = +7", "1e2 = 100", "s + '!' = 'it''s!'",
    "p(notes) = 7", "property('N') = 7", "p = 1", "user.n = 7", "[odd ]]name] = 1",
    '"Odd ]Name" = 1', "[sys.Label] = 'mine'", "GRÖSSE = 3", "huge > 1.5", "lines LIKE 'a_b'",
    "s LIKE [like]", "s NOT LIKE 'IT%'", "s NOT LIKE '.*'", "gone = 1 OR n = 7",
    "n = 7 OR n = 1 AND n = 2", "NOT NOT n = 7", "((n) = (7))",
]  # fmt: skip
FALSE = [
    "n = 8", "s = 'IT''S'", "n IS NULL", "EXISTS(gone)", "EXISTS(sys.Label)", "n IN (1, 2)",
    "gone = 1 AND n = 8", "NOT n = 8 AND n = 8", "s LIKE 'it'", "lines LIKE 'a'",
]  # fmt: skip
UNKNOWN = [
    "gone = 1", "nil = NULL", "n <> NULL", "n = '7'", "yes = 1", "p = TRUE", "yes > FALSE",
    "list = list", "list IN (1)", "n IN (1, NULL)", "n IN (1, 'a')", "n LIKE '7'", "s LIKE n",
    "n / 0 = 1", "n % 0 = 1", "x / 0 > 1", "9223372036854775807 + 1 > 0", "1e308 * 10 > 0",
    "huge * x > 0", "s * 2 = s", "-s = s", "yes + 1 = 2", "gone = 1 AND n = 7", "gone = 1 OR n = 8",
    "p(n) = 1", "p('sys.' + s) = 1", "s LIKE [like] ESCAPE '%'",
]  # fmt: skip


@pytest.mark.parametrize(("filters", "expected"), [(TRUE, True), (FALSE, False), (UNKNOWN, None)])
def test_three_valued_verdicts(filters, expected):
    assert [sql for sql in filters if verdict(sql, PROPERTIES) is not expected] == []


@pytest.mark.parametrize(
    "filter",
    ["SYS.label = 'order' AND sys.MessageId = '7'", {"sys.Label": "order", "sys.MessageId": "7"}],
)
def test_system_properties_are_the_kind_and_the_id(filter):
    assert matches(filter, None, "order", "7")
    assert not matches(filter, {"Label": "order", "sys.Label": "order"}, None, "7")


@pytest.mark.parametrize("name", ["CorrelationId", "To", "ReplyTo"])
def test_addressing_fields_are_properties_with_the_prefix(name):
    for filter in (f"SYS.{name.lower()} = 'a'", {f"sys.{name}": "a"}):
        assert matches(filter, {f"sys.{name}": "a"}, None, "7")
        assert not matches(filter, {name: "a"}, None, "7")


def test_a_correlation_filter_needs_every_value_exactly():
    wanted = {"Priority": "High", "n": 1}
    assert matches(wanted, {"priority": "High", "n": 1.0, "more": 2})
    assert not matches(wanted, {"Priority": "high", "n": 1})
    assert not matches(wanted, {"Priority": "High", "n": True})
    assert not matches(wanted, {"Priority": "High"})


@pytest.mark.parametrize("filter", [None, {}, "TRUE"])
def test_filters_that_match_everything(filter):
    assert matches(filter)


@pytest.mark.parametrize(
    ("filter", "complaint"),
    [
        ("", "column 1, it ends too soon"),
        ("tier == 'a'", "column 7, unexpected '=': expected a name or a value"),
        ("tier = 'a", "column 8, the ' is never closed"),
        ("vip AND n = 1", "column 5, unexpected 'AND': expected a comparison"),
        ("(n = 1", "column 7, it ends too soon: expected )"),
        ("n = 1 m = 2", "column 7, unexpected 'm': expected AND, OR or the end"),
        ("n = 1)", "column 6, unexpected ')': expected AND, OR or the end"),
        ("n = 1\nAND m ? 2", "line 2, column 7"),
        ("__import__('os') = 1", "column 11"),
        ("sys.Size = 1", "use one of sys.Label, sys.MessageId, sys.CorrelationId, sys.To"),
        ("s LIKE 1", "LIKE takes text"),
        ("s LIKE 'a' ESCAPE ''", "one character"),
        ("s LIKE 'a!' ESCAPE '!'", "ends with its escape"),
        ("n = 1e999", "too large"),
        ("n = 1" + " " * 4092, "4,096"),
        ("(" * 65 + "n = 1" + ")" * 65, "64 deep"),
        ("NOT " * 65 + "n = 1", "64 deep"),
        ("-" * 4000 + "n = 1", "64 deep"),
        ({"sys.SessionId": "a"}, "not a system property"),
        ({"n": [1]}, "use SQL for IN"),
        ({1: 1}, "not text"),
        (7, "SQL text or a dict"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_filter_gets_one_helpful_line(filter, complaint):
    with pytest.raises(ConfigError, match=re.escape(complaint)) as caught:
        check(filter)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "sql",
    [
        "n=0 OR n=1 AND NOT NOT NOT (" * 64 + "n=1" + ")" * 64,
        "0+1*-(" * 64 + "n" + ")" * 64 + "=1",
        " OR ".join(["n=2"] * 580 + ["n=1"]),
        " AND ".join(["(n=1)"] * 400),
        "n IN (" + "2," * 2000 + "1)",
        "n" + "+0" * 2000 + "=1",
    ],
    ids=lambda sql: sql[:20],
)
def test_filters_at_the_limits_work(sql):
    assert matches(sql, {"n": 1})


def test_like_does_not_backtrack():
    assert not matches("s LIKE '" + "%a" * 1000 + "%b'", {"s": "a" * 60_000})


@seeded
@given(st.text("ab%_", max_size=7), st.text("ab\n", max_size=7))
def test_like_agrees_with_shell_patterns(pattern, text):
    glob = pattern.replace("%", "*").replace("_", "?")
    assert matches(f"s LIKE '{pattern}'", {"s": text}) == fnmatchcase(text, glob)


def test_only_filters_whose_equalities_hold_are_tested():
    class Watched(int):
        def __hash__(self):
            lookups.append(self)
            return super().__hash__()

    shapes = ["a = 'x' AND b = {}", "c IN ({}, -1) AND d > 0", "e = {} OR e = -1", "f{} = 1"]
    filters = [shape.format(n) for n in range(100) for shape in shapes]
    router, lookups = Router((sql, sql) for sql in filters), []
    numbers = {name: Watched(n) for name, n in {"f4": 1, "b": 7, "c": 8, "d": 1, "e": 9}.items()}
    found = router.match(numbers | {"a": "x"}, None, None)
    assert found == ["f4 = 1", "a = 'x' AND b = 7", "c IN (8, -1) AND d > 0", "e = 9 OR e = -1"]
    assert 4 <= len(lookups) < 10


def test_correlation_filters_do_not_import_the_parser():
    code = "import sys, ferryq.policy.filters as f; f.check({'a': 1}); print('lark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


names = st.sampled_from(["a", "A", "b", "c"])
constants = st.sampled_from(["0", "1", "1.0", "'x'", "'1'", "TRUE", "FALSE", "NULL"])
operands = st.recursive(
    names | constants,
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*/%"), inner),
    max_leaves=3,
)
sql_filters = st.recursive(
    st.builds("{} = {}".format, names, constants)
    | st.builds("{} IN ({}, {})".format, names, constants, constants)
    | st.builds("{} {} {}".format, operands, st.sampled_from(["=", "<", "<>"]), operands)
    | st.builds("{} LIKE p({})".format, operands, operands),
    lambda inner: st.builds(
        "({} {} {})".format, inner, st.sampled_from(["AND", "OR", "AND NOT"]), inner
    ),
    max_leaves=4,
)
common_values = st.sampled_from([0, 1, 1.0, "x", "1", True, False, None, [1], {"a": 1}, 10**400])
any_properties = st.dictionaries(names, common_values | st.floats() | st.text(max_size=3))


@seeded
@given(st.lists(sql_filters, max_size=6), st.lists(any_properties, min_size=5, max_size=5))
def test_the_index_finds_what_testing_each_filter_finds(filters, messages):
    indexed = Router((sql, n) for n, sql in enumerate(filters))
    # An OR with something that is not an equality keeps a filter out of the index.
    alone = [Router([(f"{sql} OR 1 < 0", n)]) for n, sql in enumerate(filters)]
    for properties in messages:
        expected = [n for router in alone for n in router.match(properties, None, None)]
        assert indexed.match(properties, None, None) == expected


@seeded
@given(
    sql_filters, st.integers(0, 40), st.integers(0, 3), st.text("'\"[]().,e1 -\n\0é²", max_size=3)
)
def test_a_damaged_filter_works_or_is_refused(sql, at, removed, inserted):
    with suppress(ConfigError):
        router = Router([(sql[:at] + inserted + sql[at + removed :], "hit")])
        assert router.match({"a": 1, "b": "x"}, None, None) in ([], ["hit"])
