"""Every cause, with its mechanism and its fix."""

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue import cards, links, models, processes
from inspan.diagnosis.catalogue.entry import Entry

SECTIONS = {
    "Cards, drivers and packages": cards.ENTRIES,
    "Links between cards and machines": links.ENTRIES,
    "Models and memory": models.ENTRIES,
    "Settings and processes": processes.ENTRIES,
}
CATALOGUE: dict[Cause, Entry] = {
    entry.cause: entry for entries in SECTIONS.values() for entry in entries
}
