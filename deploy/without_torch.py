"""Prints the requirements in ./pyproject.toml apart from torch, and those of the extras named."""

import re
import sys

import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = [requirement for extra in sys.argv[1:] for requirement in project["optional-dependencies"][extra]]
for requirement in [*project["dependencies"], *extras]:
    if not re.match(r"torch(?![\w.-])", requirement):
        print(requirement)
