"""AWS as moto serves it, on loopback, with dummy credentials."""

import contextlib
import sys

import boto3

from berth.sandbox.processes import LOOPBACK
from tests.support.processes import Processes, free_port
from tests.support.waiting import wait_until

ZONE = "us-east-1a"

# `moto_server` answers on threads, and moto's state is not safe for that.
_SERVE = """
import sys
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple
run_simple(sys.argv[1], int(sys.argv[2]), DomainDispatcherApplication(create_backend_app))
"""


class Moto:
    def __init__(self, address):
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        session = boto3.Session("dummy", "dummy", region_name="us-east-1")
        self.ec2 = session.client("ec2", endpoint_url=f"http://{address}")
        self.autoscaling = session.client("autoscaling", endpoint_url=f"http://{address}")
        data = {"ImageId": "ami-12345678", "InstanceType": "m5.large"}
        template = self.ec2.create_launch_template(LaunchTemplateName="nodes", LaunchTemplateData=data)
        self.launch_template = template["LaunchTemplate"]["LaunchTemplateId"]
        subnets = self.ec2.describe_subnets(Filters=[{"Name": "availability-zone", "Values": [ZONE]}])
        self.subnet = subnets["Subnets"][0]["SubnetId"]

    def create_group(self, name, size=0, *, least=0, most=100, tags=None):
        self.autoscaling.create_auto_scaling_group(
            AutoScalingGroupName=name,
            LaunchTemplate={"LaunchTemplateId": self.launch_template, "Version": "1"},
            MinSize=least,
            MaxSize=most,
            DesiredCapacity=size,
            VPCZoneIdentifier=self.subnet,
            Tags=[
                {"Key": f"k8s.io/cluster-autoscaler/node-template/{key}", "Value": value, "PropagateAtLaunch": False}
                for key, value in (tags or {}).items()
            ],
        )

    def group(self, name):
        return self.autoscaling.describe_auto_scaling_groups(AutoScalingGroupNames=[name])["AutoScalingGroups"][0]

    def target(self, name):
        return self.group(name)["DesiredCapacity"]

    def machines(self, name):
        """Return the provider ID of each instance, by the name that its node would have."""
        instances = self.group(name)["Instances"]
        return {each["InstanceId"]: f"aws:///{each['AvailabilityZone']}/{each['InstanceId']}" for each in instances}


@contextlib.contextmanager
def moto_server():
    port = free_port()
    with Processes() as processes:
        command = (sys.executable, "-c", _SERVE, LOOPBACK, port)
        environment = {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false", "AWS_EC2_METADATA_DISABLED": "true"}
        server = processes.command(*command, name="moto", env=environment, address=f"{LOOPBACK}:{port}")
        wait_until(lambda: server.get("/moto-api/")[0] == 200)
        yield Moto(server.address)
