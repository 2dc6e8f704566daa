"""Seeded random sequences of operations on the shop API, compared with a reference model after each step."""

import random
from collections import defaultdict
from contextlib import ExitStack

import pytest

from facetrec.serving.shop import processes
from facetrec.serving.shop.storage.erasure import erase_users
from facetrec.store.state.event_log import rotate_events
from tests.support.fake_model_server import ITEMS
from tests.support.history_store import FinishedProcess, clear_history_store, snapshot_history_store
from tests.support.servers import wait_until
from tests.support.shop_site import read_training_events

STEP_COUNT = 80
OPERATION_WEIGHTS = {
    "post_events": 10,
    "retry_events": 5,
    "log_in": 5,
    "erase_user": 1,
    "patch_item": 3,
    "change_catalogue": 1.5,
    "rotate_log": 2,
    "restart_api": 0.7,
    "clear_store": 1,
    "snapshot_store": 1.5,
    "restore_store": 1.5,
}
CHANGING_ITEMS = ITEMS[:4]


class ReferenceShop:
    """The expected state. Each event has its own item, which identifies it in a history."""

    def __init__(self):
        self.visitors_by_item = {}  # in the order of arrival
        self.session_users = {}
        self.erased_visitors = set()
        self.catalogue = dict.fromkeys(ITEMS, True)
        self.overrides = {}

    def post_event(self, event):
        """Return whether the event is stored."""
        session = event["session"]
        visitor = event["user"] or self.resolve_session(session)
        if visitor in self.erased_visitors or event["item"] in self.visitors_by_item:
            return False
        self.visitors_by_item[event["item"]] = visitor
        if event["user"] and session:
            self.log_in(session, event["user"])
        return True

    def log_in(self, session, user):
        visitor = f"session:{session}"
        if self.erased_visitors.isdisjoint([visitor, user]):
            self.session_users[session] = user
            self.visitors_by_item |= dict.fromkeys(self.get_history(visitor), user)

    def erase_user(self, user):
        sessions = {user} | {session for session, session_user in self.session_users.items() if session_user == user}
        self.erased_visitors |= {user} | {f"session:{session}" for session in sessions}
        for session in sessions:
            self.session_users.pop(session, None)

    def resolve_session(self, session):
        return self.session_users.get(session, f"session:{session}")

    def get_history(self, visitor):
        if visitor in self.erased_visitors:
            return []
        return [item for item, owner in self.visitors_by_item.items() if owner == visitor]

    def list_available_items(self):
        return [item for item, is_available in (self.catalogue | self.overrides).items() if is_available]


class ShopStateMachine:
    """Applies each of `OPERATION_WEIGHTS` to both the API and the reference."""

    def __init__(self, site, exit_stack, seed):
        self.site = site
        self.reference = ReferenceShop()
        self.random = random.Random(seed)
        self.exit_stack = exit_stack
        self.ids = []  # of users and of sessions alike
        self.sent_events = []
        self.catalogue_number = 0
        self.write_catalogue()
        self.restart_api()
        self.snapshot_store()

    def choose_id(self):
        """Return one of the latest ids, so that they collide often, and erased ones go out of use."""
        if not self.ids or self.random.random() < 0.06:
            self.ids.append(f"id{len(self.ids)}")
        return self.random.choice(self.ids[-5:])

    def post_events(self):
        events = []
        for _ in range(self.random.randint(1, 3)):
            has_user, has_session = self.random.choice([(True, False), (False, True), (False, True), (True, True)])
            event_id = f"event{len(self.sent_events) + len(events)}"
            user = self.choose_id() if has_user else None
            session = self.choose_id() if has_session else None
            events.append({"user": user, "session": session, "item": event_id, "id": event_id, "behavior": "view"})
        self.sent_events += events
        self.send_events(events)

    def retry_events(self):
        self.send_events(self.random.sample(self.sent_events, min(3, len(self.sent_events))))

    def send_events(self, events):
        assert self.api.call("POST", "/events", events)["stored"] == sum(map(self.reference.post_event, events))

    def log_in(self):
        session = self.choose_id()
        user = self.choose_id()
        self.api.call("PUT", f"/sessions/{session}", {"user": user})
        self.reference.log_in(session, user)

    def erase_user(self):
        user = self.choose_id()
        self.site.replace_file("erase.csv", f"user\n{user}\n")  # without the users who were erased earlier
        erase_users(self.site.config, [user])
        self.reference.erase_user(user)

    def patch_item(self):
        item = self.random.choice(CHANGING_ITEMS)
        self.reference.overrides[item] = self.random.random() < 0.5
        self.api.set_availability(item, self.reference.overrides[item])

    def change_catalogue(self):
        """Change every price and one item's availability."""
        item = self.random.choice(CHANGING_ITEMS)
        self.reference.catalogue[item] = not self.reference.catalogue[item]
        self.reference.overrides.pop(item, None)
        title = self.write_catalogue()
        wait_until(lambda: self.api.get(f"/items?search={title}"), 30)

    def write_catalogue(self):
        """Return the new title of every item."""
        self.catalogue_number += 1
        title = f"edition-{self.catalogue_number}"
        lines = [
            f"{item},{title},{self.catalogue_number},{int(is_available)}\n"
            for item, is_available in self.reference.catalogue.items()
        ]
        self.site.replace_file("items.csv", "item,title,price,available\n" + "".join(lines))
        return title

    def rotate_log(self):
        rotate_events(self.site.layout)

    def restart_api(self):
        self.exit_stack.close()
        self.api = self.exit_stack.enter_context(self.site.run_api())

    def clear_store(self):
        clear_history_store(self.site)
        self.write_during_recovery()

    def snapshot_store(self):
        self.restore_snapshot = snapshot_history_store(self.site)

    def restore_store(self):
        self.restore_snapshot()
        self.write_during_recovery()

    def write_during_recovery(self):
        self.retry_events()
        self.post_events()
        wait_until(lambda: self.api.send("GET", "/users/anyone/history").status == 200, 30)

    def check_visitor(self, visitor_id):
        reference = self.reference
        assert self.api.get_history(visitor_id) == reference.get_history(visitor_id)
        assert self.api.get_session_history(visitor_id) == reference.get_history(reference.resolve_session(visitor_id))

    def check_availability(self):
        items = self.api.get_items(f"/users/{self.choose_id()}/recommendations?k={len(ITEMS)}")
        assert sorted(items) == sorted(self.reference.list_available_items())

    def check_training_events(self):
        items_by_visitor = defaultdict(list)
        for row in read_training_events(self.site.layout):
            items_by_visitor[row["user"]].append(row["item"])
        for visitor in {*items_by_visitor, *self.reference.visitors_by_item.values()}:
            assert sorted(items_by_visitor[visitor]) == sorted(self.reference.get_history(visitor))


@pytest.mark.parametrize(("site", "seed"), [("sqlite", 0), ("redis", 4)], indirect=["site"])
def test_api_agrees_with_the_reference_model(site, seed, monkeypatch):
    monkeypatch.setattr(processes, "start_process", lambda *_: site.skip_export() and FinishedProcess())
    with ExitStack() as exit_stack:
        machine = ShopStateMachine(site, exit_stack, seed)
        operations = machine.random.choices(list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()), k=STEP_COUNT)
        for operation in [*OPERATION_WEIGHTS, *operations]:
            print(operation)  # pytest shows the sequence after a failure
            getattr(machine, operation)()
            machine.check_visitor(machine.choose_id())
            machine.check_availability()
        for visitor_id in machine.ids:
            machine.check_visitor(visitor_id)
    machine.check_training_events()
