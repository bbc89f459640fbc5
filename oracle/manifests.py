"""Checks the manifests of `plan --emit` against the projects' own schemas. Exits 1 on a fault.

python oracle/manifests.py CRD.yaml... < MANIFESTS

As an API server with strict validation does, it refuses a field that a schema does not have.
"""

import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml


def closed(schema: Any) -> Any:
    if isinstance(schema, dict) and "properties" in schema:
        own = {name: closed(each) for name, each in schema["properties"].items()}
        is_open = schema.get("x-kubernetes-preserve-unknown-fields", False)
        return schema | {"properties": own, "additionalProperties": is_open}
    if isinstance(schema, dict) and "items" in schema:
        return schema | {"items": closed(schema["items"])}
    return schema


def main(*paths: str) -> int:
    schemas = {}
    for path in paths:
        spec = yaml.load(Path(path).read_text(), yaml.CSafeLoader)["spec"]
        for version in spec["versions"]:
            key = f"{spec['group']}/{version['name']}", spec["names"]["kind"]
            schemas[key] = closed(version["schema"]["openAPIV3Schema"])
    checked = faults = 0
    for resource in filter(None, yaml.safe_load_all(sys.stdin)):
        if schema := schemas.get((resource["apiVersion"], resource["kind"])):
            checked += 1
            for error in jsonschema.Draft4Validator(schema).iter_errors(resource):
                faults += 1
                print(resource["kind"], error.json_path, error.message[:200])
    print(f"{checked} resources checked, {faults} faults")
    return int(faults > 0 or not checked)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
