import troubleshooting

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue import SECTIONS


def test_every_cause_has_one_entry():
    listed = [entry.cause.value for entries in SECTIONS.values() for entry in entries]
    missing = [cause.value for cause in Cause if cause.value not in listed]
    assert not missing, f"add {', '.join(missing)} to src/inspan/diagnosis/catalogue"
    assert len(listed) == len(set(listed))


def test_the_troubleshooting_page_is_current():
    is_current = troubleshooting.PAGE.read_text() == troubleshooting.page()
    assert is_current, "run `python scripts/troubleshooting.py`"
