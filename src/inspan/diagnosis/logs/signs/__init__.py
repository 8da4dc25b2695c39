"""The messages that libraries print for each cause.

Patterns are in lower case and hold no quotes, as the text is squeezed. Where two signs match at
the same place, the earlier one in these lists wins.
"""

from inspan.diagnosis.logs.signs import cards, inspan, links, models, network, packages

SIGNS = (*inspan.SIGNS, *cards.SIGNS, *packages.SIGNS, *links.SIGNS, *network.SIGNS, *models.SIGNS)
