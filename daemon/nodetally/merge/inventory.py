"""Which cards a vendor has: the library's list, checked against the bus and the stored cards."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from nodetally.facts.stored import KnownCard
from nodetally.facts.vendors import NEVER, Answer
from nodetally.merge.cards import Card, Presence, recall, remember
from nodetally.merge.inputs import CardState, Inputs
from nodetally_probes.api import Condition, DeviceReport, Finding, Identity, ProbeState, Vendor
from nodetally_probes.api.pci import VGA, Function


def take_inventory(
    vendor: Vendor, inputs: Inputs, known: Sequence[KnownCard], card_states: Mapping[str, CardState]
) -> tuple[list[Card], list[KnownCard]]:
    """The vendor's cards in order of id, and what to remember of them."""
    sources = inputs.host.cards.get(vendor.name), inputs.reports[vendor.name].answers, known
    if not any(sources) and vendor.name not in (*inputs.settings.expect, *inputs.host.platforms):
        return [], []
    inventory = _Inventory(vendor, inputs, known, card_states)
    inventory.add_listed()
    inventory.add_rest_of_bus()
    inventory.add_rest_of_memory()
    memory = inventory.memory()
    inventory.add_expected()
    return sorted(inventory.cards.values(), key=lambda card: card.id), memory


class _Inventory:
    """Each step claims bus functions and stored records, and leaves the rest to the next."""

    def __init__(
        self,
        vendor: Vendor,
        inputs: Inputs,
        known: Sequence[KnownCard],
        card_states: Mapping[str, CardState],
    ) -> None:
        self._vendor = vendor
        self._inputs = inputs
        self._host = inputs.host
        self._boot_id = inputs.host.machine.boot_id
        self._card_states = card_states
        self._report = inputs.reports[vendor.name]
        self._answered = self._report.state is ProbeState.OK
        self._bus = {card.address: card for card in inputs.host.cards.get(vendor.name, ())}
        self._answers = _distinct(self._report.answers)
        self._known = self._without_foreign(known)
        self._unclaimed = list(self._known)
        self.cards: dict[str, Card] = {}

    def _without_foreign(self, known: Sequence[KnownCard]) -> list[KnownCard]:
        """Drop the stored cards that belong to another machine.

        A cloned machine may have the original's machine id, but has none of its cards' UUIDs.
        """
        present = {answer.report.identity.uuid for answer in self._answers} - {None}
        stored = {card.uuid for card in known} - {None}
        if self._answered and present and stored and not present & stored:
            return [card for card in known if card.boot_id == self._boot_id]
        return list(known)

    def _claim(self, matches: Callable[[KnownCard], object]) -> KnownCard | None:
        found = next(filter(matches, self._unclaimed), None)
        if found:
            self._unclaimed.remove(found)
        return found

    def _claim_slot(self, address: str | None) -> KnownCard | None:
        """The record of whatever was at an address, unless another model is there now."""
        function = self._bus.get(address or "")
        return self._claim(
            lambda known: (
                address
                and known.pci_address == address
                and (function is None or known.pci_device in (None, function.device))
            )
        )

    def add_listed(self) -> None:
        # UUIDs are matched first, so that a card that has moved is not mistaken for the card that
        # is now in its old slot.
        by_uuid = [self._claim_uuid(s.report.identity.uuid) for s in self._answers]
        pairs = list(zip(self._answers, by_uuid, strict=True))
        shifted = any(
            known and known.index not in (None, answer.report.identity.index)
            for answer, known in pairs
        )
        for answer, known in sorted(pairs, key=lambda p: not p[0].report.identity.pci_address):
            identity = answer.report.identity
            if identity.uuid is None and identity.pci_address is None:
                known = None if shifted else self._claim_index(identity)
            self._add_answer(answer, known)

    def _claim_uuid(self, uuid: str | None) -> KnownCard | None:
        return self._claim(
            lambda known: uuid and uuid in (known.uuid, *(p.uuid for p in known.partitions or ()))
        )

    def _claim_index(self, identity: Identity) -> KnownCard | None:
        """The record with a nameless device's index, unless the bus has a better candidate."""
        likely = self._likely_address(identity)
        no_other = likely is None or any(k.id == likely and not k.ours for k in self._known)
        return self._claim(
            lambda known: (
                known.listed
                and (known.index, known.boot_id) == (identity.index, self._boot_id)
                and known.id not in self.cards
                and (known.pci_address in self._bus or no_other)
            )
        )

    def _add_answer(self, answer: Answer, known: KnownCard | None) -> None:
        identity = answer.report.identity
        address = identity.pci_address
        if address is None and known and known.boot_id == self._boot_id:
            address = known.pci_address
        address = address or self._likely_address(identity)
        if known is None and identity.uuid is None:
            known = self._claim_slot(address)
        function = self._bus.get(address or "")
        if function and self._vendor.is_passed_through(function):
            return  # The library has yet to notice that the card was passed through.
        if known and known.listed and _is_bare(answer):
            description = recall(known, address)
        elif identity.uuid and identity.pci_address:
            description = answer.report
        else:
            # The stored UUID fills in, so that a card keeps its faults and marks
            # while its UUID is unreadable.
            uuid = identity.uuid or (known.uuid if known else None)
            description = replace(
                answer.report, identity=replace(identity, pci_address=address, uuid=uuid)
            )
        names = (address, identity.uuid, f"{self._vendor.name}-{identity.index}")
        self._add(names, Presence.LISTED, description, answer, function, known)

    def _likely_address(self, identity: Identity) -> str | None:
        """Where a device that gave no address sits. Libraries number devices in bus order."""
        not_ours = {known.pci_address for known in self._known if not known.ours}
        free = [
            address
            for address, function in self._bus.items()
            if address not in self.cards and not self._vendor.is_passed_through(function)
        ]
        earlier = [
            card.id
            for card in self.cards.values()
            if card.function and (card.description.identity.index or 0) < (identity.index or 0)
        ]
        after = [address for address in free if address > max(earlier, default="")]
        return min(after or free, key=lambda address: address in not_ours, default=None)

    def _add(
        self,
        names: Sequence[str | None],
        presence: Presence,
        description: DeviceReport,
        answer: Answer | None = None,
        function: Function | None = None,
        known: KnownCard | None = None,
    ) -> None:
        """Add a card under the first of its names that is free."""
        last_resort = f"{self._vendor.name}-unnamed-{len(self.cards)}"
        name = next((name for name in names if name and name not in self.cards), last_resort)
        self.cards[name] = Card(name, presence, description, answer, function, known)

    def add_rest_of_bus(self) -> None:
        for address, function in self._bus.items():
            if address in self.cards:
                continue
            known = self._claim_slot(address)
            presence = self._presence(function, known)
            if known and known.listed and presence.is_ours:
                description = recall(known, address)
            else:
                model = self._vendor.model(function)
                description = DeviceReport(
                    Identity(pci_address=address, product=model.product if model else None),
                    partitions=self._vendor.nominal_parts(function),
                )
            self._add([address], presence, description, None, function, known)
        # A card and its virtual functions never both count.
        for parent in {card.parent for card in self.cards.values() if card.presence.is_ours}:
            if parent in self.cards:
                self.cards[parent] = replace(self.cards[parent], presence=Presence.PARENT)

    def _presence(self, function: Function, known: KnownCard | None) -> Presence:
        """Judge a card that is on the bus and not in the library's list."""
        if self._vendor.is_passed_through(function):
            return Presence.PASSED_THROUGH
        was_listed = known is not None and known.listed
        if self._host.container and known and self._answered:
            # What an earlier container was given says nothing about this one.
            was_listed = self._card_states.get(known.uuid or known.id, CardState()).listed
        has_functions = any(other.parent == function.address for other in self._bus.values())
        if has_functions and (self._answered or not was_listed):
            return Presence.PARENT
        library_knows = self._answered and any(
            (seen.address, seen.driver) == (function.address, function.driver)
            for seen in self._report.bus
        )
        if (
            not library_knows
            and (known is None or known.ours)
            and not (self._answered and was_listed)
        ):
            return Presence.UNASKED
        if was_listed:
            return (
                Presence.UNASKED if self._may_be_unnamed(function.address) else Presence.NOT_LISTED
            )
        if self._host.container:
            return Presence.NOT_GIVEN
        # A display card under another driver only drives a screen. Under the vendor's own driver,
        # an unlisted card is dead.
        if (function.kind == VGA and not self._vendor.is_driven(function)) or function.parent:
            return Presence.NEVER_LISTED
        return Presence.NOT_LISTED if library_knows else Presence.UNASKED

    def _may_be_unnamed(self, address: str) -> bool:
        """Whether this card could be the one in a slot that stalls and has not given its name.

        We have then only guessed which card is in that slot, and which one the library lacks.
        """
        listed = [card for card in self.cards.values() if card.answer]
        named = [c.id for c in listed if c.answer and c.answer.report.identity.pci_address]
        for card in listed:
            is_pending = card.answer and (card.answer.suspected or card.answer.read_at == NEVER)
            is_guess = not self._card_states.get(card.key, CardState()).was_unreadable
            # Libraries number devices in bus order, so a named card between the two settles it.
            low, high = sorted((address, card.id))
            is_near = not any(low <= other <= high for other in named)
            if is_pending and is_guess and is_near:
                return True
        return False

    def add_rest_of_memory(self) -> None:
        """A stored card that nothing accounts for is missing, unless it can be explained."""
        doubtful, excused = [], 0
        set_aside = sum(not known.ours for known in self._known)
        for known in list(self._unclaimed):
            bus_can_tell = self._host.bus_readable and known.pci_device is not None
            same_boot = known.boot_id == self._boot_id
            if not known.ours or known.parent in self._bus or self._left_with_container(known):
                # Virtual functions come and go as their card is set up.
                excused += known.ours
            elif not (self._answered or bus_can_tell):
                self._add_recalled(known, Presence.UNASKED)
            elif not (same_boot and self._answered):
                doubtful.append(known)
            elif known.id not in self.cards:
                self._add_recalled(known, Presence.GONE)
        # Across a reboot, or with no UUIDs to go by, only a count that fell proves a loss.
        doubtful.sort(key=lambda known: known.id in self.cards)
        ours = sum(card.presence.is_ours for card in self.cards.values())
        newly_set_aside = max(len(self.cards) - ours - set_aside, 0)
        shortfall = sum(known.ours for known in self._known) - excused - ours - newly_set_aside
        # While the library is starting, it may yet say which card is missing.
        starting = self._report.state is ProbeState.STARTING
        for known in doubtful[: max(shortfall, 0)]:
            self._add_recalled(known, Presence.UNASKED if starting else Presence.GONE)

    def _left_with_container(self, known: KnownCard) -> bool:
        seen = self._card_states.get(known.uuid or known.id, CardState()).listed
        return self._host.container and known.pci_device is None and not seen

    def _add_recalled(self, known: KnownCard, presence: Presence) -> None:
        address = known.pci_address if known.id not in self.cards else None
        self._add((known.id, known.uuid), presence, recall(known, address), known=known)

    def memory(self) -> list[KnownCard]:
        """The cards to store. While the library gives no answer, its last listing is kept."""
        if not self._answered and any(known.listed for known in self._known):
            return self._known
        return [
            replace(card.known, index=None)
            if card.known and card.presence is Presence.GONE
            else remember(card, self._vendor.name, self._boot_id)
            for card in sorted(self.cards.values(), key=lambda card: card.id)
        ]

    def add_expected(self) -> None:
        name = self._vendor.name
        present = sum(
            card.presence is not Presence.NEVER_LISTED and card.parent not in self.cards
            for card in self.cards.values()
        )
        can_tell = self._answered or self._host.bus_is_complete
        for number in range(present, self._inputs.settings.expect.get(name, 0)):
            presence = Presence.EXPECTED if can_tell else Presence.UNASKED
            self._add([f"{name}-expected-{number + 1}"], presence, DeviceReport(Identity()))
        if name in self._host.platforms and not self.cards:
            presence = Presence.NOT_LISTED if self._answered else Presence.UNASKED
            self._add([f"{name}-integrated"], presence, DeviceReport(Identity()))


def _is_bare(answer: Answer) -> bool:
    """Whether the device was not read, so that its stored record describes it better."""
    asleep = Condition(Finding.ASLEEP) in answer.report.conditions
    return answer.failed or answer.read_at == NEVER or asleep


def _distinct(answers: Sequence[Answer]) -> list[Answer]:
    """One answer per card, and no UUID on two cards."""
    split = {s.report.identity.pci_address for s in answers if s.report.partitions is not None}
    failed = {s.report.identity.pci_address for s in answers if s.failed}
    by_card: dict[object, Answer] = {}
    # The dies of one card have a slot each; if any of them has failed, so has the card.
    for answer in sorted(answers, key=lambda s: (not s.failed, s.read_at == NEVER)):
        who = answer.report.identity
        whole = who.pci_address is not None and who.pci_address in split | failed
        key = (
            who.pci_address if whole else (who.pci_address, who.uuid, who.pci_address or who.index)
        )
        by_card.setdefault(key if who != Identity() else object(), answer)
    uses = Counter(s.report.identity.uuid for s in by_card.values())
    return sorted(
        (s if uses[s.report.identity.uuid] == 1 else _without_uuid(s) for s in by_card.values()),
        key=lambda s: s.report.identity.index or 0,
    )


def _without_uuid(answer: Answer) -> Answer:
    identity = replace(answer.report.identity, uuid=None)
    return replace(answer, report=replace(answer.report, identity=identity))
