import pytest
from hypothesis import given, seed, settings, strategies

from tercet.agents.permissions import policy_for
from tercet.tools.commands import command_resources
from tercet.workspace.policy import strictest


def decide(denied, command, allowed="*"):
    policy = policy_for({"shell": {allowed: "allow", denied: "deny"}}, "shell")
    return strictest(*map(policy.decide, command_resources(command)))


def test_an_option_does_not_hide_a_denied_subcommand_of_an_allowed_program():
    commands = ("git -C . commit", "git -C . log", "git log --grep commit")
    assert [decide("git commit *", command, "git *") for command in commands] == ["deny", "allow", "allow"]


@pytest.mark.parametrize(
    ("denied", "command"),
    [
        ("git commit", "git --no-pager commit"),
        ("git commit*", "git -p commit -m x"),
        ("/usr/bin/git commit *", "git commit"),
        ("git commit *", "bash -c 'git -C . commit'"),
        ("git commit *", "env " + "A=1 " * 20 + "git commit"),
        ("git push --force *", "git -C . push origin main -uf"),
        ("git reset --hard *", "git reset -q HEAD --hard"),
        ("git push origin main", "git push -u origin main"),
        ("git * --force *", "git -C . push --force=yes"),
        ("docker rm *", "docker -Dl debug --context x rm y"),
        ("docker volume rm *", "docker -Hlocal volume --opt x rm y"),
        ("kubectl delete -n prod *", "kubectl -n prod delete pod x"),
        ("kubectl delete --namespace=prod *", "kubectl --namespace prod delete pod x"),
        ("cargo publish *", "cargo +nightly --locked publish"),
        ("npm publish *", "npm --silent true publish"),
        ("python -m pip install *", "python -u -m pip -q install x"),
        *[("rm -rf *", f"rm {words}") for words in ("-fr x", "-f -R x", "x -vfr", "--recursive --force x")],
        ("rm -rf /", "rm -v / -fr"),
    ],
)
def test_a_denial_sees_past_options(denied, command):
    assert decide(denied, command) == "deny"


@pytest.mark.parametrize(
    ("denied", "command"),
    [
        *[
            ("git commit *", f"git {words}")
            for words in ("--no-pager log --grep commit", "-C commit status", "-p show commit", "commit-tree", "add $X")
        ],
        ("git push *", "git --no-pager stash push"),
        ("git push", "git push --dry-run"),
        ("git push --force *", "git push --force-with-lease"),
        ("git switch -c *", "git -c a=b switch main"),
        ("git commit -n *", "git commit -m '-n is gone'"),
        ("docker rm *", "docker --debug run --rm image rm x"),
        ("npm publish *", "npm --silent run publish"),
        ("python -c *", "python -m pytest -c setup.cfg"),
        ("find * -delete", "find . -depth -ls"),
        ("rm -rf *", "rm -r -- -f"),
        ("rm -rf /", "rm -rf /tmp/x"),
    ],
)
def test_a_denial_leaves_other_commands_alone(denied, command):
    assert decide(denied, command) == "allow"


@pytest.mark.parametrize(
    "command", ["git $X", "git -C . {commit,}", "git c?mmit", "git -c alias.c=commit c", "echo commit | xargs git"]
)
def test_a_subcommand_that_is_not_spelled_out_asks(command):
    assert decide("git commit *", command) == "ask"


def test_a_command_with_too_many_words_to_compare_asks():
    assert decide("git commit *", "git " + "-p " * 2000 + "commit") == "ask"


OPTIONS = [["-C", "."], ["-c", "a=b"], ["--no-pager"], ["--git-dir=a b"], ["--work-tree", "log"], ["-p"], ["-C", "-p"]]
QUOTES = [str, "'{}'".format, '"{}"'.format, "{}''".format, "\\{}".format]


@seed(1)
@settings(max_examples=80, deadline=None, database=None)
@given(
    strategies.sampled_from(["{}", "A=1 {}", "sudo -u me {}", "env -i nice -n 5 {}", "cd a && ({})", "echo $({})"]),
    strategies.sampled_from(["", "/usr/bin/", "./"]),
    strategies.sampled_from(["git", "other"]),
    strategies.lists(strategies.sampled_from(OPTIONS), max_size=4),
    strategies.permutations(["-a", "-n", "file"]) | strategies.just(["-nva"]),
    strategies.randoms(use_true_random=False),
)
def test_no_spelling_of_a_denied_command_is_allowed(frame, folder, program, options, rest, random):
    words = [folder + program, *(word for option in options for word in option), "commit", *rest]
    command = frame.format(" ".join(f"'{word}'" if " " in word else random.choice(QUOTES)(word) for word in words))
    for denied in (f"{program} commit *", f"{program} commit -an *"):
        assert decide(denied, command) in (("ask", "deny") if "$(" in frame else ("deny",))
