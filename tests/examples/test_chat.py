from support import PATIENCE

import fastpool


def test_a_conversation(launch, free_address):
    address = free_address()
    launch(address, "chat.py", "{}:{}".format(*address))

    def join(name):
        client = fastpool.Client(address, framing=fastpool.Lines(), timeout=PATIENCE)
        assert client.receive() == b"What is your name?"
        client.send(name)
        assert client.receive() == b"* " + name + b" joined"
        return client

    with join(b"one") as one, join(b"two") as two:
        two.send(b"hello")
        two.send(b"/quit")
        assert [two.receive() for _ in range(2)] == [b"two: hello", b"Goodbye"]
        assert [one.receive() for _ in range(3)] == [b"* two joined", b"two: hello", b"* two left"]
