"""The blocks that are alive at the last boundary, in this process and its children."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from pytest_gpumem.data.results import HolderKind
from pytest_gpumem.measure.ledger.blocks import Block, Key
from pytest_gpumem.measure.ledger.cut import HOST, Cut
from pytest_gpumem.measure.ledger.digest import Digest, Move


class Inventory:
    """A process is known by any object that stands for it, and this one by None."""

    def __init__(self) -> None:
        # By process, device and address.
        self._blocks: defaultdict[object, defaultdict[int, dict[int, Block]]]
        self._blocks = defaultdict(lambda: defaultdict(dict))
        self.held: Counter[Key] = Counter()
        """Those that have a holder."""
        self.by_holder: Counter[tuple[int, str]] = Counter()
        """Their bytes, by device and holder."""
        self.borrowed: dict[Key, Block] = {}
        self._standing: dict[tuple[object, int], Mapping[str, int]] = {}  # by process and device
        self._on_card: dict[tuple[object, int], int | None] = {}

    def follow(self, process: object, cut: Cut) -> None:
        """Take in what `cut` allocated, and point each of its frees to the block that it ends."""
        for device, part in cut.devices.items():
            blocks = self._blocks[process][device]
            self._standing[process, device] = part.standing
            self._on_card[process, device] = part.on_card
            for event in part.relabelled:
                if (block := blocks.get(event["addr"])) and block.event:
                    block.event.update(event)
            for move in part.digest.moves if part.digest else ():
                if not (block := move.block):
                    continue
                block.device, block.in_child = device, process is not None
                if known := blocks.pop(block.address, None):
                    self._bury(known)
                if move.kind == "allocated":
                    blocks[block.address] = block
                elif known:
                    known.freed, known.event = block.freed, known.event or block.event
                    move.block = known
            if part.live is not None:
                part.digest = part.digest or Digest()
                part.digest.moves += self.match(process, device, part.live)

    def match(self, process: object, device: int, live: Mapping[int, int]) -> list[Move]:
        """Catch up with the sizes that are `live` at each address, where no history tells how they
        came to be. Return the moves that this took, in no true order."""
        blocks, moves = self._blocks[process][device], []
        for block in [block for at, block in blocks.items() if live.get(at) != block.size]:
            self._bury(blocks.pop(block.address))
            moves.append(Move("freed", block))
        for address in [address for address in live if address not in blocks]:
            blocks[address] = Block(address, live[address], device, in_child=process is not None)
            moves.append(Move("allocated", blocks[address]))
        return moves

    def of_this_process(self) -> list[Block]:
        on_cards = (blocks for device, blocks in self._blocks[None].items() if device != HOST)
        return [block for blocks in on_cards for block in blocks.values()]

    def all_blocks(self) -> list[Block]:
        by_device = (pair for each in self._blocks.values() for pair in each.items())
        return [b for device, blocks in by_device if device != HOST for b in blocks.values()]

    def standing(self) -> dict[str, int]:
        """As `Measurement.found`, on the device that has the most of each."""
        sums: Counter[tuple[str, int]] = Counter()
        for (_, device), sizes in self._standing.items():
            for figure, size in sizes.items():
                sums[figure, device] += size
        return {figure: size for (figure, _), size in reversed(sums.most_common()) if size > 0}

    def on_cards(self) -> int | None:
        """The sum of every `DeviceCut.on_card`, if all are known."""
        sizes = self._on_card.values()
        return None if None in sizes else sum(filter(None, sizes))

    def forget(self, child: object) -> None:
        self._on_card = {key: n for key, n in self._on_card.items() if key[0] is not child}
        self._standing = {key: n for key, n in self._standing.items() if key[0] is not child}
        for blocks in self._blocks.pop(child, defaultdict(dict)).values():
            for block in blocks.values():
                self._bury(block)

    def assign(self, block: Block, holder: str, kind: HolderKind | None = None) -> None:
        block.holder, block.kind = holder, kind
        block.rank = self.held[block.key]
        self.held[block.key] += 1
        self.by_holder[block.device, holder] += block.size

    def lend(self, block: Block, borrower: str) -> None:
        block.borrower = borrower
        self.borrowed[block.key] = block

    def _bury(self, block: Block) -> None:
        block.alive = False
        if block.holder is not None:
            self.held[block.key] -= 1
            if not self.held[block.key]:
                del self.held[block.key]
            self.by_holder[block.device, block.holder] -= block.size
            if not self.by_holder[block.device, block.holder]:
                del self.by_holder[block.device, block.holder]
            if self.borrowed.get(block.key) is block:
                del self.borrowed[block.key]
