"""Everything that users call explains itself in `help()` and in an editor."""

import inspect

import pytest

import keras_h5seq
from keras_h5seq import testing
from keras_h5seq.array.stats import Stats
from keras_h5seq.diagnosis.report import Report


def public_members(cls):
    """The methods and properties that the class itself defines, by their full names."""
    for name, member in vars(cls).items():
        if not name.startswith("_") and (inspect.isfunction(member) or type(member) is property):
            yield f"{cls.__name__}.{name}", member


PUBLIC = {name: getattr(keras_h5seq, name) for name in keras_h5seq.__all__}
PUBLIC.update({name: getattr(testing, name) for name in testing.__all__})
for cls in (keras_h5seq.H5Array, keras_h5seq.H5Sequence, Report, Stats):
    PUBLIC.update(public_members(cls))


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_a_docstring_of_its_own(name):
    assert PUBLIC[name].__doc__
