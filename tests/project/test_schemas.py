import json
import runpy
import tomllib

import jsonschema
import pytest

import kvreplay


def stored(root, name):
    return json.loads((root / "schemas" / f"{name}.schema.json").read_text("utf-8"))


def test_the_schemas_are_those_of_the_code(root):
    generator = runpy.run_path(str(root / "schemas" / "generate.py"))
    for name, struct in generator["STRUCTS"].items():
        assert stored(root, name) == generator["schema_of"](struct), "run `make schemas`"


def test_what_is_written_and_shipped_fits_its_schema(root):
    trace = root / "traces" / "w600.jsonl"
    jsonschema.validate(kvreplay.run(trace, gpus=2).to_dict(), stored(root, "summary"))
    jsonschema.validate(kvreplay.curve(trace).to_dict(), stored(root, "curve-summary"))
    row = json.loads(trace.read_text().splitlines()[0])
    jsonschema.validate(row, stored(root, "trace-row"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(row | {"input_length": -1}, stored(root, "trace-row"))
    sweeps = list((root / "reports").glob("*.toml"))
    assert sweeps
    for path in sweeps:
        fields = tomllib.loads(path.read_text())
        jsonschema.validate(fields, stored(root, "plan-sweep" if "command" in fields else "sweep"))
