from setuptools import setup

setup(
    name="roadscene_ros",
    version="0.1.0",
    packages=["roadscene_ros"],
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/roadscene_ros"]),
        ("share/roadscene_ros", ["package.xml"]),
        ("share/roadscene_ros/launch", ["launch/roadscene.launch.xml"]),
    ],
    entry_points={"console_scripts": ["node = roadscene_ros.node:main"]},
)
