"""What is refused before any token, what is passed over, and that neither leaves work behind."""

import json

import psutil
import pytest
from llguidance import LLMatcher

from inspan.core.protocol.request import Constraint
from inspan.engine.grammar.schemas import bytes_as_tokens
from inspan.engine.grammar.trial import proven_grammar

RUN = "a?b?" * 50000
DOUBLINGS = "".join(f"A{n + 1}: A{n} A{n}\n" for n in range(16))
SPENT = {
    "properties": {"a": {"type": "integer"}},
    "patternProperties": {"^a$": {"minimum": 5}},
    "additionalProperties": False,
}


def of_schema(schema, lenient=False):
    whole = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    return Constraint("json", json.dumps(whole | {"x-guidance": {"lenient": lenient}}))


def allows(constraint, text):
    parser = LLMatcher(bytes_as_tokens(), proven_grammar(constraint), log_level=0)
    return parser.validate_tokens(list(text.encode())) == len(text.encode())


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("regex", RUN),
        Constraint("regex", "[xy]{9}" + "(?:a|)(b{0,2})" * 9000),
        Constraint("regex", "x(" + "|".join(["a?b?" * 900] * 99) + ")"),
        Constraint("grammar", f"start: /[xy]/ /[xy]/ /{RUN}/"),
        Constraint("grammar", f'start: /[xy]/ A16\n{DOUBLINGS}A0: ["a"] /b?/'),
        Constraint("grammar", "root ::= [xy] run\nrun ::= " + '"a"? "b"? ' * 1500),
        Constraint("json", "{}", whitespace=RUN),
        of_schema({"pattern": RUN}),
    ],
    ids=lambda constraint: constraint.source[:20],
)
def test_a_long_run_of_optional_parts_is_refused_wherever_it_stands(constraint):
    with pytest.raises(ValueError, match="optional parts in a row"):
        proven_grammar(constraint)


def test_many_optional_parts_are_fine_if_they_are_not_in_a_row():
    assert allows(Constraint("regex", "(a?b?){50000}"), "abba")
    assert allows(Constraint("regex", "a?b?c" * 5000), "acbc")
    assert allows(Constraint("regex", "|".join(f"w{n}s?" for n in range(5000))), "w77s")


def test_a_grammar_that_compiles_without_end_is_refused_and_its_process_is_gone():
    patterns = [{"pattern": f"a.{{{n}}}b"} for n in range(30)]
    assert allows(of_schema({"const": "before"}), '{"x":"before"}')
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match="to compile"):
        proven_grammar(of_schema({"type": "string", "allOf": patterns, "maxLength": 200}))
    assert set(psutil.Process().children()) < before
    assert allows(of_schema({"const": "after"}), '{"x":"after"}')


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("pattern", {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 2}, "ab", "abc"),
        ("patternProperties", SPENT, {"a": 5}, {"a": 4}),
        ("patternProperties", SPENT | {"patternProperties": {"^(?!-)": {}}}, {"b": 1}, {"a": ""}),
        ("patternProperties", {"type": "object", "patternProperties": {"a": {}, "b": {}}}, {}, 1),
        ("multipleOf", {"type": "number", "multipleOf": 1e-30}, 1, "a"),
        ("uniqueItems", {"type": "array", "uniqueItems": True}, [1], 1),
        ("type", {"type": "int", "enum": [1]}, 1, 2),
    ],
)
def test_a_keyword_is_refused_by_name_or_passed_over_alone(keyword, schema, good, bad):
    with pytest.raises(ValueError, match=f"`{keyword}` at #/properties/x cannot be enforced"):
        proven_grammar(of_schema(schema))
    lenient = of_schema(schema, lenient=True)
    assert allows(lenient, json.dumps({"x": good}))
    assert not allows(lenient, json.dumps({"x": bad}))


def test_a_pattern_that_also_matches_other_names_is_enforced():
    constraint = of_schema(SPENT | {"patternProperties": {"^a": {"minimum": 5}}})
    assert allows(constraint, '{"x": {"a": 5, "ab": 6}}')
    assert not allows(constraint, '{"x": {"a": 5, "b": 6}}')
    assert not allows(of_schema(SPENT, lenient=True), '{"x": {"a": 5,')


def test_a_lenient_schema_that_nothing_fits_keeps_its_type():
    constraint = of_schema({"type": "integer", "minimum": 3, "maximum": 1}, lenient=True)
    assert allows(constraint, '{"x": 2}') and not allows(constraint, "2")
