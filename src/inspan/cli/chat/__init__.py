"""Chat with a running server in the terminal."""

import argparse

from inspan.cli.client import remote_flags
from inspan.cli.terminal import discard_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=remote_flags.DEFAULT_URL,
        help="the server's OpenAI-compatible API (default: %(default)s)",
    )
    parser.add_argument("--model-name", help="default: the first model that the server lists")
    parser.add_argument("--system-prompt", help="a system message to begin the chat with")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="print one reply and leave")
    remote_flags.add_remote_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from inspan.cli.chat.conversation import Chat, converse
    from inspan.cli.client.api import Server

    if args.quick is not None and not args.quick.strip():
        raise remote_flags.bad_flag("--quick", args.quick, "Give the message to send.")
    server = Server(
        remote_flags.api_root(args.url),
        remote_flags.api_key(args),
        remote_flags.silence_seconds(args),
    )
    chat = Chat(server, args.model_name, args.system_prompt)
    try:
        if args.quick is None:
            converse(chat)
        else:
            chat.ask(args.quick)
    except BrokenPipeError:
        discard_output()
    return 0
