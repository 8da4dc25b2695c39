"""The front, as the engine sees it."""

from inspan.core.ipc.channel import Channel, wait
from inspan.core.ipc.heartbeat import Heartbeat
from inspan.core.protocol.keeping import Park, Resume
from inspan.core.protocol.messages import Abort, FrontToEngine, Model, Notice, Start, Submit


class FrontLink:
    """Every method that reads raises ChannelClosed once the front has hung up."""

    def __init__(self, channel: Channel[FrontToEngine], heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self.channel = channel
        self.send = channel.send
        self.model: Model | None = None
        self.wants_parking = self.only_saves = False
        self.resume: Resume | None = None  # until it is taken
        self._starts: list[Start] = []

    def await_start(self) -> Start:
        while not self._starts:
            wait([self.channel], None)
            self.orders()  # any are for an earlier life
        return self._starts.pop()

    def notify(self, text: str) -> None:
        self.send(Notice(text))

    def orders(self) -> list[Submit | Abort]:
        self._heartbeat.tick()  # every loop of the engine comes by here
        orders: list[Submit | Abort] = []
        for message in self.channel.receive():
            if isinstance(message, Start):
                self._starts.append(message)
                self.wants_parking, self.resume = False, None
            elif isinstance(message, Park):
                self.wants_parking, self.only_saves = True, message.only_saves
            elif isinstance(message, Resume):
                self.wants_parking, self.resume = False, message
            elif isinstance(message, Model):
                self.model = message
            else:
                orders.append(message)
        return orders
