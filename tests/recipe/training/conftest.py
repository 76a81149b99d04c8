import pytest

pytest.register_assert_rewrite("tests.recipe.training.runs")
