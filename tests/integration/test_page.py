"""The status page in headless Chromium. Screenshots go to build/screenshots."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from rig.browser import PHONE, photograph, refresh
from rig.host import GIB

SERIAL = "1654922004731"


def run_job(host, device, job, pids, user="ada", memory=GIB):
    host.write("etc/passwd", "ada:x:1000:1000::/:/bin/sh\nlin:x:1001:1001::/:/bin/sh")
    for pid in pids:
        host.write(f"proc/{pid}/status", f"Uid:\t{1000 + (user != 'ada')}")
        host.write(f"proc/{pid}/comm", "python")
        host.write(f"proc/{pid}/cgroup", f"0::/system.slice/slurmstepd.scope/job_{job}/step_0")
    device.set(processes=",".join(f"{pid}:{memory}" for pid in pids), used=memory * len(pids))


def row(page, card):
    return page.locator(".card", has_text=card.id)


def plain(time):
    return f"{time[:10]} {time[11:19]} UTC"


def test_a_fault_its_time_job_serial_and_recovery_are_found_after_a_reboot(host, serve, cli, visit):
    gpu, other = host.add_nvidia(2)
    run_job(host, gpu.set(serial=SERIAL), 4711, [77])
    daemon = serve(processes=True)
    page = visit(daemon)
    expect(row(page, gpu)).to_contain_text("Slurm job 4711")

    gpu.announce(79)
    gpu.fail(15)
    other.set(throttle=0x40)
    for words in ("Xid 79", "Slurm job 4711 (ada)", SERIAL):
        expect(page.locator(".notice").first).to_contain_text(words)
    failed = next(event["time"] for event in daemon.events() if event["state"] == "unhealthy")
    assert cli("pause").exit_code == 0
    gpu.repair().set(processes=None, used=0)
    assert [cli("resume").exit_code, cli("clear", gpu.id).exit_code] == [0, 0]
    daemon.until(lambda view: view[gpu]["health"] == "healthy")
    daemon.stop()
    host.reboot()
    page = visit(serve(processes=True))

    expect(row(page, gpu)).to_contain_text("healthy1 fault in 30 days")
    row(page, gpu).locator("summary").click()
    row(page, gpu).get_by_role("button", name="History").click()
    events = page.locator("#events li")
    story = ["rebooted", "resumed", "paused", "unhealthy"]
    expect(events.locator(".state")).to_contain_text(story)
    for words in ("It has recovered", "cleared", "Xid 79"):
        expect(page.locator("#events")).to_contain_text(words)
    expect(page.locator("#events")).not_to_contain_text(other.id)
    photograph(page, "recovered")
    page.get_by_label("Search the history").fill("job 4711 unhealthy")
    for words in (plain(failed), "Slurm job 4711 (ada)", SERIAL):
        expect(events.last).to_contain_text(words)


def test_trouble_comes_first_and_gravest_first(host, serve, visit):
    gpus = host.add_nvidia(6, load=80, power_mw=540_000, temperature=64)
    host.add_metax(2, load=35)
    for number, gpu in enumerate(gpus[:5]):
        gpu.set(serial=int(SERIAL) + number)
        user, job = ("ada", 4711) if number < 4 else ("lin", 4730)
        run_job(host, gpu, job, [52100 + number], user, (52 + number) * GIB)
    gpus[5].set(load=0, power_mw=70_000, temperature=33)
    host.log("Linux version 6.8.0")
    daemon = serve(processes=True)
    page = visit(daemon)
    expect(page.locator(".card.good")).to_have_count(8)
    for turn, load in enumerate((35, 95, 60, 85, 90)):
        for number, gpu in enumerate(gpus[:5]):
            gpu.set(load=load - 7 * (number * turn % 4))
        daemon.after_polls(1)
        refresh(page)
    expect(page.locator("#verdict")).to_have_text("All is well")
    assert len(page.locator("polyline").first.get_attribute("points").split()) > 2
    photograph(page, "healthy")

    gpus[1].set(throttle=0x40, temperature=89)
    gpus[2].announce(79)
    gpus[2].fail(15)

    expect(page.locator(".notice h2")).to_have_text([gpus[2].id, gpus[1].id])
    expect(page.locator(".notice.bad")).to_contain_text("UTC, <1 min ago")
    expect(page.locator("#map")).to_contain_text("7 of 8")
    expect(page).to_have_title(re.compile("1 of 8 devices cannot take work · gpu-17"))
    assert page.locator("#notices").bounding_box()["y"] < page.locator("#map").bounding_box()["y"]
    photograph(page, "faulty")


@pytest.mark.parametrize("secure", [True, False])
def test_each_command_is_copied_by_keyboard_even_over_plain_http(host, serve, visit, secure):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()
    gpu.announce(48)
    daemon.until(lambda view: not view.offered)
    commands = re.findall("`(.*?)`", daemon.view()[gpu]["reasons"][0]["remedy"])
    page = visit(daemon, secure=secure)
    search = page.get_by_label("Search the history")
    expect(page.locator(".notice .command")).to_have_text(commands)
    assert page.evaluate("Boolean(navigator.clipboard)") == secure

    for command in commands:
        page.locator(".notice").get_by_label(f"Copy {command}").press("Enter")
        expect(page.locator("#spoken")).to_have_text(f"Copied: {command}")
        search.clear()
        search.press("Control+V")
        expect(search).to_have_value(command)


def test_updates_keep_selection_focus_scroll_and_open_rows(host, serve, visit):
    gpus = host.add_nvidia(8, serial=SERIAL)
    daemon = serve()
    page = visit(daemon, viewport={"width": 1200, "height": 300})
    summary = row(page, gpus[4]).locator("summary")
    summary.press("Enter")
    row(page, gpus[4]).get_by_text(SERIAL).dblclick()
    summary.focus()
    summary.evaluate("summary => summary.scrollIntoView()")
    place = summary.bounding_box()["y"]

    gpus[0].fail(15)
    gpus[4].set(load=63)
    expect(page.locator(".notice")).to_have_count(1)
    expect(summary).to_contain_text("63%")

    expect(summary).to_be_focused()
    expect(row(page, gpus[4]).get_by_text(SERIAL)).to_be_visible()
    assert page.evaluate("String(getSelection())") == SERIAL
    assert summary.bounding_box()["y"] == pytest.approx(place, abs=1)


def test_the_whole_history_shows_by_device_and_is_fetched_only_when_it_grows(host, serve, visit):
    gpus = host.add_nvidia(20)
    daemon = serve()
    daemon.settled()
    for gpu in gpus:
        gpu.set(throttle=0x40)
    daemon.until(lambda view: all(view.codes(gpu) for gpu in gpus))
    page = visit(daemon)
    expect(page.locator("#events li")).to_have_count(len(daemon.events()))
    expect(page.locator(".notice h2")).to_have_text("20 devices")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    refresh(page)
    assert f"{daemon.url}/v1/events" not in asked

    page.get_by_label("Device", exact=True).select_option(gpus[3].id)
    gpus[3].set(throttle=0)

    expect(page.locator("#events .state")).to_have_text(["healthy", "degraded"])
    expect(page.locator("#extent")).to_contain_text(f"2 of {len(daemon.events())} events")


def test_the_one_clock_is_the_daemons_in_utc(host, serve, visit):
    host.add_nvidia()[0].fail(15)
    daemon = serve()
    since = daemon.settled().devices[0]["reasons"][0]["since"]

    page = visit(daemon, timezone_id="Asia/Tokyo", time=datetime.now(UTC) + timedelta(days=3))

    expect(page.locator(".notice .since")).to_have_text(f"since {plain(since)}, <1 min ago")
    expect(page.locator("#events time").first).to_have_text(plain(daemon.events()[-1]["time"]))
    expect(page.locator("#extent")).to_contain_text("All times are UTC")
    daemon.stop()
    page.clock.fast_forward("02:05:00")
    expect(page.locator(".notice .since")).to_contain_text("2 h 5 min ago")


def test_56_slices_fit_two_phone_screens_and_the_idle_ones_stand_out(host, serve, cli, visit):
    gpus = host.add_nvidia(8)
    slices = [part for gpu in gpus for part in gpu.split(dict.fromkeys(range(7), "1g.10gb"))]
    for number, part in enumerate(slices):
        part.set(used=0)
        if number % 5:
            run_job(host, part, 900 + number, [100 + number], ("ada", "lin")[number % 2], 6 * GIB)
    daemon = serve(processes=True)
    daemon.settled()
    page = visit(daemon, viewport=PHONE)

    expect(page.locator(".card.good")).to_have_count(8)
    expect(page.locator(".slice.idle b")).to_have_text(["idle"] * 12)
    expect(page.locator("#map")).to_contain_text("12 idle")
    assert page.locator("#devices").bounding_box()["height"] < 2 * PHONE["height"]
    row(page, gpus[0]).locator("summary").click()
    expect(row(page, gpus[0]).get_by_label("Processes")).to_contain_text("Slurm job 901")
    photograph(page, "mig")

    gpus[1].announce(48)
    assert cli("cordon", slices[0].uuid).exit_code == 0
    expect(page.locator(".notice h2")).to_have_text([gpus[1].id, f"{gpus[0].id}-mig1.0"])
    expect(page.locator(".slice.idle")).to_have_count(10)
    photograph(page, "mig-faulty")


def test_no_process_is_dropped_silently(host, serve, visit):
    few, many = host.add_nvidia(2)
    run_job(host, few, 4711, range(70, 79))
    many.set(processes=",".join(f"{pid}:1" for pid in range(1000, 1260)))
    page = visit(serve(processes=True))

    summary = row(page, few).locator("summary")
    expect(summary).to_contain_text("ada · Slurm job 4711 pid 70 · 1.0 GiB")
    summary.get_by_text("and 7 more processes").click()
    last = row(page, few).locator("tbody tr").nth(8).locator("td")
    expect(last).to_have_text(["ada", "78", "Slurm job 4711", "1.0 GiB", "python"])
    expect(last.first).to_be_visible()
    expect(row(page, many)).to_contain_text("Only the 256 largest processes")


def test_a_card_that_cannot_take_work_is_never_green(host, serve, cli, visit):
    fine, cordoned, excluded, empty, _ = host.add_nvidia(5)
    empty.split({})
    daemon = serve(exclude=excluded.id, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    daemon.settled()
    assert cli("cordon", cordoned.id, "--reason", "new fans").exit_code == 0
    page = visit(daemon)

    words = ["healthy", "cordoned", "excluded", "no partitions", "masked"]
    expect(page.locator(".card .standing")).to_have_text(words)
    expect(page.locator(".card.good")).to_contain_text(fine.id)
    assert cli("cordon", "--owner", "ops", "--for", "2h", "--reason", "a `rm -rf x`").exit_code == 0
    notice = page.locator(".notice", has_text="This node is cordoned")
    expect(notice).to_contain_text(re.compile(r"a `rm -rf x`, owner ops, by .*, until .* UTC"))
    expect(page.locator("#devices .good, #devices .idle")).to_have_count(0)
    photograph(page, "held")

    assert cli(*notice.locator(".command").inner_text().split()[1:]).exit_code == 0
    expect(page.locator(".card.good")).to_have_count(1)


def test_limits_are_explained_and_a_pause_says_until_when(host, serve, cli, visit):
    host.add_nvidia(4)
    host.add_metax()
    daemon = serve(limits__GPU="2", reserved__CPU="0.1")
    page = visit(daemon)

    expect(page.locator(".cap")).to_have_text(
        ["Capped at 2 by [limits]", "0.1 kept back by [reserved]"]
    )
    expect(page.locator("#map")).to_contain_text("2 of 5")
    assert cli("pause", "--for", "45m").exit_code == 0
    until = daemon.view().probes["nvidia"]["message"].removeprefix("until ")
    expect(page.locator(".card.held")).to_have_count(5)
    expect(page.locator(".notice h2")).to_have_text(f"Polling is paused until {plain(until)}")
    expect(page.locator(".notice .command")).to_have_text("nodetally resume")
    photograph(page, "paused")


def test_when_the_connection_is_lost_the_banners_stay_and_can_be_read(host, serve, visit):
    host.add_nvidia(2)
    host.add_metax()
    daemon = serve()
    daemon.settled()
    host.nvml.fail(9)
    page = visit(daemon)
    expect(page.locator(".notice h2")).to_have_text("No fresh data from nvidia")
    expect(page.locator(".gauge")).to_have_count(2)
    colour = "element => getComputedStyle(element).color"
    ink, green = (page.locator(part).evaluate(colour) for part in (".notice h2", ".good .state"))

    daemon.stop()

    expect(page.locator("#connection")).to_contain_text(re.compile("is lost. What you see .* UTC"))
    expect(page.locator(".notice h2")).to_have_css("color", ink)
    expect(page.locator("main")).to_have_css("opacity", "1")
    expect(page.locator(".good .state")).not_to_have_css("color", green)
    photograph(page, "lost")
    host.nvml.repair()
    serve(listen=f"127.0.0.1:{daemon.port}")
    expect(page.locator("#verdict")).to_have_text("All is well")
    expect(page.locator("#connection")).to_be_empty()


def test_a_suspect_is_shown_as_unknown_and_a_trial_run_says_so(host, serve, visit):
    slow, _ = host.add_nvidia(2)
    daemon = serve(grace="1h", enforce=False)
    daemon.settled()
    slow.fail("hang")
    daemon.until(lambda view: view.verdict == "unknown")

    page = visit(daemon)

    expect(page.locator("#verdict .state")).to_have_class(re.compile("unsure"))
    expect(row(page, slow)).to_contain_text("unknown")
    expect(page.locator("#notices")).to_contain_text("It is being tested alone")
    expect(page.locator("#notices")).to_contain_text("Not enforced")
    photograph(page, "suspect")


def test_a_slowdown_is_found_and_times_do_not_mislead(host, serve, visit):
    hot, capped = host.add_nvidia(2, load=99, power_mw=630_000)
    run_job(host, capped, 4711, [77])
    hot.set(remap_pending=1)
    first = serve(processes=True, slow_after="500ms")
    first.until(lambda view: view.codes(hot) == ["remap_pending"])
    first.stop()
    daemon = serve(processes=True, slow_after="500ms", interval="50ms")
    page = visit(daemon)
    expect(page.locator(".notice")).to_contain_text("the daemon was down for <1 min of that")
    expect(page.locator("#events")).to_contain_text("The daemon was not running for")

    capped.set(throttle=0x4, clock1=1200, power_mw=349_000, power_limit_mw=350_000)
    daemon.after_polls(20)
    hot.announce(48)
    since = daemon.until(lambda view: "xid_48" in view.codes(hot))[hot]["reasons"][0]["since"]

    notice = page.locator(".notice").first
    expect(notice.locator(".heading .since")).to_contain_text(plain(since))
    expect(notice.locator(".reason", has_text="withdraws it")).to_contain_text("Xid 48")
    expect(row(page, capped)).to_contain_text("Throttled: 1200 of 1980 MHz · power cap")
    photograph(page, "slowdown")
    page.locator("#search").fill("throttle 4711")
    expect(page.locator("#events li")).to_contain_text("Throttled for at least")
    # The entry is rewritten in its place, behind later events.
    capped.set(throttle=0, clock1=1980)
    expect(page.locator("#events li")).not_to_contain_text("at least")
