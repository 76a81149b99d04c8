import pytest

pytest.register_assert_rewrite("tests.versions.handover", "tests.versions.support")
