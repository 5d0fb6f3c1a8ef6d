"""Who may read what."""

import json

import pytest

from sidecar.web import access
from tests.support.programs import eventually
from tests.support.server import sidecar
from tests.support.web import ADMIN, BANK, SHOP, asking, guarded


def tenants_of(lines):
    return {line["tenant"] for line in lines}


def cookie(site, token):
    answer = site.call("/sign-in", method="POST", body={"token": token})
    assert answer.status == 303
    assert "HttpOnly" in answer.headers["Set-Cookie"] and token not in answer.headers["Set-Cookie"]
    return {"Cookie": answer.headers["Set-Cookie"].partition(";")[0]}


def test_a_token_sees_the_names_of_its_entry_and_the_admin_token_all(site):
    assert tenants_of(site.records(token=SHOP)) == {"shop", "shop-eu"}
    assert tenants_of(site.records("tenant=shop-eu", SHOP)) == {"shop-eu"}
    assert tenants_of(site.records(headers=cookie(site, BANK))) == {"bank"}
    assert tenants_of(site.records(token=ADMIN)) == {"shop", "shop-eu", "bank", "python"}


@pytest.mark.parametrize("token", [None, "wrong", SHOP[:-1]])
def test_nothing_is_shown_without_a_token(site, token):
    job = site.finished("/api/searches", ADMIN)["id"]
    paths = ["/", "/?grep=order", "/savings", "/api/savings", f"/api/searches/{job}/records", f"/send?search={job}"]
    for path in paths:
        answer = site.call(path, token)
        assert answer.status == 401 and "shop" not in answer.text
    assert site.call("/api/searches", token, "POST").status == 401
    assert site.call("/healthz").status == site.call("/static/style.css").status == 200


def test_another_tenant_is_refused_in_the_same_words_as_one_that_does_not_exist(site):
    answers = [site.call(f"/api/searches?tenant=shop&tenant={name}", SHOP, "POST") for name in ("bank", "nobody")]
    assert {(each.status, each.text) for each in answers} == {(403, answers[0].text)}


def test_no_page_or_link_shows_another_tenant(site):
    job = site.finished("/api/searches", BANK)["id"]
    for path in ["/", "/?since=2026-01-01", f"/?search={job}", "/?grep=4242", "/savings", "/api/savings"]:
        answer = site.call(path, SHOP)
        assert answer.status == 200 and "bank" not in answer.text and "vault" not in answer.text
    for method, path in [("GET", ""), ("GET", "/records"), ("DELETE", ""), ("POST", "/send")]:
        assert site.call(f"/api/searches/{job}{path}", SHOP, method).status == 404
    assert site.call("/api/savings", BANK).json["total"]["records_in"] == 2


@pytest.mark.parametrize("headers", [{"Origin": "http://other.example"}, {"Sec-Fetch-Site": "same-site"}])
def test_another_site_cannot_send(site, headers):
    session = cookie(site, SHOP)
    job = site.finished("/api/searches", headers=session)["id"]
    for path in (f"/send?search={job}", f"/api/searches/{job}/send", "/sign-out"):
        assert site.call(path, method="POST", headers=session | headers).status == 403
    assert site.sink.records == []


def test_a_session_ends_and_cannot_be_extended(site, monkeypatch):
    name, _, value = cookie(site, SHOP)["Cookie"].partition("=")
    monkeypatch.setattr(access, "SESSION_SECONDS", -1)
    for wrong in (f"9{value}", access.session_for(SHOP), "x"):
        assert site.call("/", headers={"Cookie": f"{name}={wrong}"}).status == 401


@pytest.mark.parametrize("then", ["//other.example", "https://other.example", "./?a\r\nSet-Cookie: b", ".//x"])
def test_signing_in_leads_only_to_our_pages(site, then):
    assert site.call("/sign-in", method="POST", body={"token": SHOP, "then": then}).headers["Location"] == "./"


def test_every_search_is_logged_with_its_reader_and_no_token(site):
    jobs = [site.finished(f"/api/searches?grep=needle{n}", BANK)["id"] for n in range(8)]
    logged = {each["job"]: (each["reader"], each["query"]) for each in site.logged("search") if "reader" in each}
    assert [logged[job] for job in jobs] == [("bank", f"?grep=needle{n}") for n in range(8)]
    assert not any(secret in site.stderr for secret in (ADMIN, SHOP, BANK, "vault"))


def test_a_proxy_is_believed_only_from_its_addresses(site, web):
    def behind(address):
        proxy = {"addresses": address, "tenants_header": "X-Teams"}
        return web(site.config | {"web": {"proxy": proxy}}, *asking(site.server))

    near, headers = behind("127.0.0.0/24"), {"X-Teams": "bank, shop-eu", "X-Forwarded-User": "on-call"}
    assert tenants_of(near.records(headers=headers)) == {"bank", "shop-eu"}
    assert near.logged("search")[0]["reader"] == "on-call (proxy)"
    assert near.call("/api/searches", method="POST", headers={"X-Teams": " , "}).status == 403
    assert near.call("/api/savings", headers={"X-Teams": ""}).json["tenants"] == []
    assert near.call("/", headers={"X-Teams": "shop", "x-teams": "*"}).status == 401
    assert behind("127.0.0.2").call("/", headers=headers).status == 401


def test_a_changed_token_stops_working_without_a_restart(web):
    site = web(guarded())
    session = cookie(site, SHOP)
    site.config["tenants"]["shop"]["read_token"] = "newer"
    site.write_config()
    eventually(lambda: site.call("/", "newer").status == 200)
    assert site.call("/", SHOP).status == site.call("/", headers=session).status == 401


def test_with_no_tokens_only_this_machines_names_are_served(web):
    site = web({"tenants": {}})
    assert site.call("/").status == 200
    assert site.call("/", headers={"Host": "other.example"}).status == 403


@pytest.mark.parametrize(
    ("config", "listen", "said"),
    [
        ({}, "0.0.0.0:0", "anyone who can reach 0.0.0.0:0"),
        ({"tenants": {"shop": {"token": "t"}}}, "127.0.0.1:0", "tenants have tokens"),
        ({"tenants": {"shop": {"read_token": " "}}}, "127.0.0.1:0", "it is blank"),
        (guarded(tenants={"shop": {"read_token": ADMIN}}), "127.0.0.1:0", "the admin token"),
    ],
)
def test_an_unsafe_setup_does_not_start(tmp_path, config, listen, said):
    if "listen" in config:
        config["listen"] = {"admin": {"address": "127.0.0.1:0", "token": ADMIN}}
    (tmp_path / "c.json").write_text(json.dumps(config))
    done = sidecar("web", "-c", tmp_path / "c.json", "--listen", listen)
    assert done.returncode == 1 and said in done.stderr.decode()


def test_a_teams_file_keeps_its_entrys_readers_but_not_those_of_default(site, web, tmp_path):
    (tmp_path / "teams").mkdir()
    for name in ("shop-eu", "python"):
        (tmp_path / f"teams/{name}.yaml").write_text("rules: []")
    tenants = {"default": {"read_token": BANK}, "shop": site.config["tenants"]["shop"]}
    other = web(site.config | {"tenants": tenants, "tenants_dir": str(tmp_path / "teams")}, *asking(site.server))
    assert tenants_of(other.records(token=SHOP)) == {"shop", "shop-eu"}
    assert tenants_of(other.records(token=BANK)) == {"bank"}
    for name in ("nobody", "python", "shop", "shop-eu", "(other)"):  # a refusal would show that a name is taken
        assert other.records(f"tenant={name}", BANK) == []


def test_a_server_gives_its_files_only_to_the_admin_token(site, serve):
    assert serve({"retain": {"dir": "retained"}}).admin("/retained?list=files")[0] == 403
    assert site.server.admin("/retained?list=files", headers={"Authorization": f"Bearer {SHOP}"})[0] == 403
    admin = {"Authorization": f"Bearer {ADMIN}"}
    assert site.server.admin("/retained?list=files", headers=admin)[0] == 200
    keys = ["../config.yaml", site.server.path, ".sent.db", "a%00"]
    for query in [*(f"key={key}&start=0&size=9" for key in keys), "list=objects&key=../", "key=a&start=0&size=9999999"]:
        assert site.server.admin(f"/retained?{query}", headers=admin)[0] == 400
